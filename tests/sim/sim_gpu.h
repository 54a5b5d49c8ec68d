#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/gpu/driver.h"

namespace rdmad::test {

// One simulated GPU, which every process of its node shares, and its faults. Its memory is the
// host's, and its kernels' own code runs on the CPU when their stream is waited for.
struct SimGpu {
  GpuInfo info;
  uint64_t taken_bytes = 0;  // By some other process.
  bool failed = false;
  bool damages_copies = false;                                       // Those of its copy engine.
  std::function<absl::Status()> before_new_stream = absl::OkStatus;  // An error refuses it.
  std::function<void()> during_next_wait = [] {};

  uint64_t allocated_bytes = 0;
  int daemon_contexts = 0;
  uint64_t daemon_waits = 0;
};
using SimGpus = std::vector<std::shared_ptr<SimGpu>>;

SimGpus NewSimGpus(const std::string& node, int count, uint64_t memory_bytes);

// For one process.
std::shared_ptr<GpuDriver> NewSimDriver(SimGpus gpus);

}  // namespace rdmad::test
