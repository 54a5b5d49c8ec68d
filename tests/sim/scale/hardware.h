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

  // As many as the daemon starts, each as fast as `./dev bench kernels` found one core to be.
  int workers = 16;
  double hash_speed = 8.6 * kGiB;
  double pack_speed = 3.4 * kGiB;
};

}  // namespace rdmad::test
