#pragma once

#include <cstdint>
#include <vector>

#include "tests/sim/scale/hardware.h"
#include "tests/support/moe_job.h"

namespace rdmad::test {

// The least time in which any daemon could move a job's weights. It comes from the layouts alone,
// and knows nothing of plans. An inference node must receive once each byte that its ranks want,
// and between them the trainer's nodes must send the model once.
struct Bounds {
  static Bounds Of(const MoeJob& job, const Hardware& hardware);

  double link_seconds = 0;
  uint64_t model_bytes = 0;
  std::vector<uint64_t> wanted_bytes;  // By inference node.
};

}  // namespace rdmad::test
