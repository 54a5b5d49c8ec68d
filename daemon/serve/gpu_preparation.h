#pragma once

#include "daemon/gpu/gpus.h"
#include "daemon/serve/preparation.h"

namespace rdmad::serve {

// Runs a job of kind kOnGpu or kDeltasOnGpu, with a single wait for the GPU. Orders whose bytes
// have spilled to the host, or cannot be pinned, are left for the CPU. Blocks.
Prepared PrepareOnGpu(gpu::Gpus& gpus, Preparation job);

}  // namespace rdmad::serve
