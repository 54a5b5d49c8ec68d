#pragma once

#include "kernels/gpu/gpu.h"

namespace rdmad::tensors {

// What can reach some memory. Host memory that is pinned for a GPU can be reached by both.
struct Place {
  Gpu* gpu = nullptr;
  bool on_host = true;
  GpuStream stream = nullptr;  // On which its owner uses it.

  bool operator==(const Place&) const = default;
};

// By CUDA ordinal. The first call loads libcuda. A GPU stays open until the process ends, because
// closing it would wait for the whole device. Fails in a process that was forked after its parent
// had used CUDA. Thread-safe.
absl::StatusOr<Gpu*> OpenGpu(int ordinal);

}  // namespace rdmad::tensors
