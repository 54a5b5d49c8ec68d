#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tests/sim/scale/hardware.h"
#include "tests/support/moe_job.h"

namespace rdmad::test {

// The least time in which any daemon could move a job's weights, if it checked them. They come
// from the layouts alone, and know nothing of plans.
//
// An inference node must receive and hash once each byte that its ranks want. Between them, the
// trainer's nodes must hash and send the model once, and pack what is wanted by columns.
struct Bounds {
  static Bounds Of(const MoeJob& job, const Hardware& hardware);

  double seconds() const { return std::max(link_seconds, compute_seconds); }

  double link_seconds = 0;
  double compute_seconds = 0;
  uint64_t model_bytes = 0;
  std::vector<uint64_t> wanted_bytes;  // By inference node.
};

}  // namespace rdmad::test
