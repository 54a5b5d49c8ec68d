#include "kernels/stream_rows.h"

#include <algorithm>
#include <cstring>

// Highway includes this file again for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/stream_rows.cc"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rdmad::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Only whole cache lines are streamed: a partial one would be flushed at great cost.
void StreamRow(const std::byte* source, std::byte* target, size_t size_bytes) {
  constexpr size_t kLineBytes = 64;
  const hn::CappedTag<uint32_t, kLineBytes / sizeof(uint32_t)> words;

  size_t done = std::min(size_bytes, -reinterpret_cast<uintptr_t>(target) % kLineBytes);
  std::memcpy(target, source, done);
  const size_t lines_end = done + ((size_bytes - done) / kLineBytes * kLineBytes);
  for (; done < lines_end; done += hn::Lanes(words) * sizeof(uint32_t)) {
    hn::Stream(hn::LoadU(words, reinterpret_cast<const uint32_t*>(source + done)), words,
               reinterpret_cast<uint32_t*>(target + done));
  }
  std::memcpy(target + done, source + done, size_bytes - done);
}

[[maybe_unused]] void StreamEachRow(const Rows& rows) {
  for (int64_t i = 0; i < rows.count; ++i) {
    const std::byte* source = rows.source + (i * rows.source_stride_bytes);
    std::byte* target = rows.target + (i * rows.target_stride_bytes);
    StreamRow(source, target, rows.size_bytes);
  }
}

}  // namespace
}  // namespace rdmad::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rdmad {

HWY_EXPORT(StreamEachRow);

void StreamRows(const Rows& rows) { HWY_DYNAMIC_DISPATCH(StreamEachRow)(rows); }

void FinishStreaming() { hwy::FlushStream(); }

}  // namespace rdmad
#endif
