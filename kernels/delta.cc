#include "kernels/delta.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "common/check.h"
#include "common/units.h"

// Highway includes this file again for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/delta.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rdmad::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Returns a bit for each of 64 words, set where `a` and `b` differ.
HWY_INLINE uint64_t CompareWords(const std::byte* a, const std::byte* b) {
  const hn::CappedTag<uint8_t, 64> bytes;
  const hn::CappedTag<uint16_t, 32> words;
  const auto load = [&](const std::byte* at) {
#if HWY_TARGET == HWY_SCALAR
    std::ignore = bytes;
    uint16_t word = 0;
    std::memcpy(&word, at, sizeof(word));
    return hn::Set(words, word);
#else
    return hn::BitCast(words, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(at)));
#endif
  };
  uint64_t equal = 0;
#pragma GCC unroll 4
  for (size_t word = 0; word < 64; word += hn::Lanes(words)) {
    uint64_t bits = 0;
    hn::StoreMaskBits(words, hn::Eq(load(a + (2 * word)), load(b + (2 * word))),
                      reinterpret_cast<uint8_t*>(&bits));
    equal |= bits << word;
  }
  return ~equal;
}

// Lists the positions of the words that differ, and returns their number. `words` must be a
// multiple of 64, and `positions` needs room for `words + 4` entries. Positions are written four at
// a time, valid or not, because a branch for each would often be mispredicted.
[[maybe_unused]] size_t ListChanges(const std::byte* a, const std::byte* b, size_t words,
                                    uint16_t* positions) {
  constexpr uint64_t kLastBit = uint64_t{1} << 63U;
  constexpr size_t kPrefetchBytes = 2048;  // The hardware prefetcher stops at each page's end.
  uint16_t* next = positions;
  for (size_t first = 0; first < words; first += 64, a += 128, b += 128) {
    for (const std::byte* line : {a, a + 64, b, b + 64}) {
      __builtin_prefetch(reinterpret_cast<const void*>(  // NOLINT(*-no-int-to-ptr)
          reinterpret_cast<uintptr_t>(line) + kPrefetchBytes));
    }
    uint64_t mask = CompareWords(a, b);
    uint16_t* const end = next + std::popcount(mask);
    do {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, mask &= mask - 1) {
        *next++ = static_cast<uint16_t>(first + std::countr_zero(mask | kLastBit));
      }
    } while (mask != 0);
    next = end;
  }
  return next - positions;
}

}  // namespace
}  // namespace rdmad::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rdmad {
namespace {

static_assert(std::endian::native == std::endian::little);

HWY_EXPORT(ListChanges);

constexpr size_t kWordsOfMask = 64;
constexpr size_t kWordsAtOnce = 1024;  // Few enough to be still in the L1 cache when encoded.
constexpr size_t kLongestSkip = 255;
constexpr int8_t kLiteral = -128;

struct Record {
  uint8_t skip;
  int8_t step;
  uint16_t literal;  // Present only if `step` is kLiteral.
};
constexpr size_t kShortRecordBytes = 2;

uint16_t WholeWord(std::span<const std::byte> bytes, size_t index) {
  uint16_t word = 0;
  std::memcpy(&word, &bytes[2 * index], sizeof(word));
  return word;
}

uint16_t LoadWord(std::span<const std::byte> bytes, size_t index) {
  if ((2 * index) + 1 == bytes.size()) return std::to_integer<uint16_t>(bytes.back());
  return WholeWord(bytes, index);
}

void StoreWord(std::span<std::byte> bytes, size_t index, uint16_t word) {
  if ((2 * index) + 1 == bytes.size()) {
    bytes.back() = static_cast<std::byte>(word);
  } else {
    std::memcpy(&bytes[2 * index], &word, sizeof(word));
  }
}

class DeltaWriter {
 public:
  explicit DeltaWriter(std::span<std::byte> room) : room_(room) {}

  // Call it in ascending order of `index`. Returns false if there is no room.
  bool Add(size_t index, uint16_t before, uint16_t after) {
    for (; index - next_ > kLongestSkip; next_ += kLongestSkip + 1) {
      if (!Put({kLongestSkip, 0, 0})) return false;
    }
    const auto step = static_cast<int16_t>(after - before);
    const bool is_small = step > kLiteral && step < -kLiteral;
    const auto skip = static_cast<uint8_t>(index - next_);
    next_ = index + 1;
    return Put({skip, is_small ? static_cast<int8_t>(step) : kLiteral, after});
  }

  std::span<std::byte> written() const { return room_.first(size_); }

 private:
  // Always writes four bytes, to avoid an unpredictable branch on the record's kind.
  bool Put(Record record) {
    if (room_.size() - size_ < sizeof(record)) return false;
    std::memcpy(&room_[size_], &record, sizeof(record));
    size_ += record.step == kLiteral ? sizeof(record) : kShortRecordBytes;
    return true;
  }

  std::span<std::byte> room_;
  size_t size_ = 0;
  size_t next_ = 0;  // The word after the last record's.
};

}  // namespace

bool IsPlainlyTooDense(std::span<const std::byte> base, std::span<const std::byte> changed,
                       size_t room_bytes) {
  // The estimate must exceed the room by a quarter of the buffer. With this many samples, that
  // margin is over five standard deviations.
  constexpr uint32_t kSamples = 128;
  // Spreads samples evenly, and never in step with a row.
  constexpr uint32_t kGoldenStep = 0x9E3779B9;
  const uint64_t words = base.size() / 2;
  if (words < kSamples) return false;
  uint64_t different = 0;
  for (uint32_t i = 1; i <= kSamples; ++i) {
    const uint32_t fraction = i * kGoldenStep;
    const size_t word = (fraction * words) >> 32U;
    different += LoadWord(base, word) != LoadWord(changed, word) ? 1 : 0;
  }
  return different * words / kSamples * kShortRecordBytes > room_bytes + (base.size() / 4);
}

std::optional<std::span<std::byte>> EncodeDelta(std::span<const std::byte> base,
                                                std::span<const std::byte> changed,
                                                std::span<std::byte> room) {
  RDMAD_CHECK(base.size() == changed.size());
  if (IsPlainlyTooDense(base, changed, room.size())) return std::nullopt;
  DeltaWriter writer(room);
  std::array<uint16_t, kWordsAtOnce + 4> positions;
  const size_t masked_words = base.size() / 2 / kWordsOfMask * kWordsOfMask;
  size_t word = 0;
  while (const size_t count = std::min(kWordsAtOnce, masked_words - word)) {
    const size_t changes = HWY_DYNAMIC_DISPATCH(ListChanges)(&base[2 * word], &changed[2 * word],
                                                             count, positions.data());
    for (const size_t at : std::span(positions).first(changes)) {
      if (!writer.Add(word + at, WholeWord(base, word + at), WholeWord(changed, word + at))) {
        return std::nullopt;
      }
    }
    word += count;
  }
  for (; word < CeilDiv(base.size(), 2); ++word) {
    const uint16_t before = LoadWord(base, word);
    const uint16_t after = LoadWord(changed, word);
    if (before != after && !writer.Add(word, before, after)) return std::nullopt;
  }
  return writer.written();
}

void DeltaReader::Patch(std::span<std::byte> window) {
  const size_t words = CeilDiv(window.size(), 2);
  // Local copies stay in registers, where stores cannot alias them.
  std::span<const std::byte> rest = rest_;
  ptrdiff_t next = next_;
  while (!rest.empty()) {
    Record record = {};
    if (rest.size() >= sizeof(record)) {
      std::memcpy(&record, rest.data(), sizeof(record));
    } else {
      std::memcpy(&record, rest.data(), rest.size());
    }
    const bool is_literal = record.step == kLiteral;
    const size_t size = is_literal ? sizeof(record) : kShortRecordBytes;
    const auto word = static_cast<size_t>(next + record.skip);
    if (size > rest.size() || word >= words) break;
    const auto stepped = static_cast<uint16_t>(LoadWord(window, word) + record.step);
    StoreWord(window, word, is_literal ? record.literal : stepped);
    rest = rest.subspan(size);
    next += record.skip + 1;
  }
  rest_ = rest;
  next_ = next - static_cast<ptrdiff_t>(words);
}

bool ApplyDelta(std::span<const std::byte> delta, std::span<std::byte> bytes) {
  DeltaReader reader(delta);
  reader.Patch(bytes);
  return reader.finished();
}

}  // namespace rdmad
#endif
