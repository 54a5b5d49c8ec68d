#pragma once

// A libibverbs with one InfiniBand port, whose reads complete as they are posted and move no
// bytes. What is left to measure is the caller's own cost. A program that links to it finds it in
// place of the real library. It checks only the depth of queues: verbs.h has the strict double.

#include <cstdint>

namespace rdmad::doubles {

inline constexpr char kInstantDevice[] = "instant0";

struct InstantTotals {
  uint64_t requests = 0;
  uint64_t bytes = 0;
};

// All that has been posted so far.
InstantTotals PostedToInstantDevice();

}  // namespace rdmad::doubles
