#pragma once

#include <memory>

#include "transports/transport.h"

namespace rdmad {

// Has `port` read, through a loopback connection, from one part of the GPU's memory into another,
// and compares the bytes (LOUD). Registering proves too little: behind PCIe ACS that succeeds, and
// then no byte arrives. Blocks.
absl::Status ProveGpuDirect(Port& port, const std::shared_ptr<Gpu>& gpu, GpuDirect method);

// Copies a pattern to the GPU, and has the kernel copy and hash it. Blocks.
absl::Status ProveGpu(const std::shared_ptr<Gpu>& gpu);

}  // namespace rdmad
