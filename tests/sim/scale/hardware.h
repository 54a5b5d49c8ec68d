#pragma once

#include "absl/time/time.h"
#include "common/units.h"

namespace rdmad::test {

// What every simulated node has. Speeds are in bytes a second.
struct Hardware {
  int rails = 8;
  double rail_speed = 400e9 / 8;  // In each direction.
  absl::Duration rail_latency = absl::Microseconds(5);
  absl::Duration control_latency = absl::Microseconds(100);  // Like the last, one way.

  // What a thread spends outside the daemon's own code: half of a bare gRPC round trip at each end
  // of a call, and the verbs transport's time for a whole piece. Both are from `./dev bench`.
  absl::Duration call_cost = absl::Microseconds(45);
  absl::Duration read_cost = absl::Nanoseconds(2700);

  // Each is as fast as `./dev bench kernels` found one Xeon core to be.
  int workers = 16;
  double hash_speed = 8.6 * kGiB;
  double pack_speed = 3.4 * kGiB;

  // With none, weights are in host memory, and the workers check them. The speed is an assumption:
  // under a third of an H100's memory bandwidth.
  int gpus = 8;
  double gpu_hash_speed = 1e12;
  double pcie_speed = 50e9;
  absl::Duration gpu_wait = absl::Microseconds(50);  // Beside a busy process it is a time slice.
  uint64_t gpu_memory_bytes = 4 * kTiB;              // So that any job fits in the default budget.
};

}  // namespace rdmad::test
