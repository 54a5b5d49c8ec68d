#pragma once

#include "daemon/gpu/gpus.h"
#include "daemon/serve/preparation.h"

namespace rdmad::serve {

// For a job whose kind is a GPU's. It waits for that GPU once, and leaves for the CPU whatever has
// spilled or cannot be pinned. Blocks.
Prepared PrepareOnGpu(gpu::Gpus& gpus, Preparation job);

}  // namespace rdmad::serve
