#pragma once

#include <cstddef>
#include <cstdint>

namespace rdmad {

// `count` runs of `size_bytes` each, evenly spaced on both sides.
struct Rows {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  uint64_t size_bytes = 0;
  int64_t count = 0;
  int64_t source_stride_bytes = 0;
  int64_t target_stride_bytes = 0;
};

// Copies with the widest non-temporal stores that this CPU has. They do not read the target's
// old bytes first, which saves a third of the memory traffic.
void StreamRows(const Rows& rows);

// Orders this thread's non-temporal stores before whatever it does next.
void FinishStreaming();

}  // namespace rdmad
