#pragma once

#include "kernels/gpu/gpu.h"

namespace rdmad::tensors {

// Which processors can access some memory. Host memory that is pinned for a GPU has both `gpu` and
// `on_host` set.
struct Place {
  Gpu* gpu = nullptr;
  bool on_host = true;
  GpuStream stream = nullptr;  // The stream on which the memory's owner uses it.

  bool operator==(const Place&) const = default;
};

// Opens a GPU by its CUDA ordinal. The first call loads libcuda. A GPU stays open until the process
// ends, because closing it would synchronise the whole device. Fails in a process that was forked
// after its parent had used CUDA. Thread-safe.
absl::StatusOr<Gpu*> OpenGpu(int ordinal);

}  // namespace rdmad::tensors
