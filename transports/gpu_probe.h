#pragma once

#include <memory>

#include "transports/transport.h"

namespace rdmad {

// Tests GPUDirect: makes `port` read from one part of the GPU's memory into another, through a
// loopback connection, and compares the bytes (LOUD). Registration alone proves too little: behind
// PCIe ACS it succeeds, and then no byte arrives. Blocks.
absl::Status ProveGpuDirect(Port& port, const std::shared_ptr<Gpu>& gpu, GpuDirect method);

// Tests the GPU: uploads a pattern, and checks that the kernel copies and hashes it right. Blocks.
absl::Status ProveGpu(const std::shared_ptr<Gpu>& gpu);

}  // namespace rdmad
