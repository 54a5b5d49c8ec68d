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

// Streams only whole cache lines, because flushing a partial line is very slow. `next` is a row to
// prefetch, or null.
void StreamRow(const std::byte* source, std::byte* target, size_t size_bytes,
               const std::byte* next) {
  constexpr size_t kLineBytes = 64;
  const hn::CappedTag<uint32_t, kLineBytes / sizeof(uint32_t)> words;
  const size_t step = hn::Lanes(words) * sizeof(uint32_t);
  const auto load = [&](size_t at) HWY_ATTR {
    return hn::LoadU(words, reinterpret_cast<const uint32_t*>(source + at));
  };
  const auto store = [&](auto vector, size_t at) HWY_ATTR {
    hn::Stream(vector, words, reinterpret_cast<uint32_t*>(target + at));
  };

  size_t done = std::min(size_bytes, -reinterpret_cast<uintptr_t>(target) % kLineBytes);
  std::memcpy(target, source, done);
  const size_t lines_end = done + ((size_bytes - done) / kLineBytes * kLineBytes);
  // Do the loads first, because a load waits for an earlier store whose address is equal modulo 4
  // KiB.
  for (; lines_end - done >= 4 * step; done += 4 * step) {
    for (size_t line = 0; next != nullptr && line < 4 * step; line += kLineBytes) {
      hwy::Prefetch(next + done + line);
    }
    const auto first = load(done);
    const auto second = load(done + step);
    const auto third = load(done + (2 * step));
    const auto fourth = load(done + (3 * step));
    store(first, done);
    store(second, done + step);
    store(third, done + (2 * step));
    store(fourth, done + (3 * step));
  }
  for (; done < lines_end; done += step) store(load(done), done);
  std::memcpy(target + done, source + done, size_bytes - done);
}

[[maybe_unused]] void StreamEachRow(const Rows& rows) {
  constexpr size_t kShortRowBytes = 8192;  // The hardware prefetcher is slow to start on each row.
  for (int64_t i = 0; i < rows.count; ++i) {
    const std::byte* source = rows.source + (i * rows.source_stride_bytes);
    const bool prefetches = rows.size_bytes <= kShortRowBytes && i + 1 < rows.count;
    StreamRow(source, rows.target + (i * rows.target_stride_bytes), rows.size_bytes,
              prefetches ? source + rows.source_stride_bytes : nullptr);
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
