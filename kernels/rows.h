#pragma once

#include <cstddef>
#include <cstdint>

namespace rdmad {

// `count` runs, evenly spaced on both sides, that each fill `size_bytes` of the target.
struct Rows {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  uint64_t size_bytes = 0;
  int64_t count = 0;
  int64_t source_stride_bytes = 0;
  int64_t target_stride_bytes = 0;
};

}  // namespace rdmad
