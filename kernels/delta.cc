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

// Each mask gets a bit for each of 64 words, set where they differ.
[[maybe_unused]] void CompareWords(const std::byte* a, const std::byte* b,
                                   std::span<uint64_t> masks) {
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
  for (uint64_t& mask : masks) {
    mask = 0;
    for (size_t word = 0; word < 64; word += hn::Lanes(words)) {
      uint64_t bits = 0;
      hn::StoreMaskBits(words, hn::Not(hn::Eq(load(a + (2 * word)), load(b + (2 * word)))),
                        reinterpret_cast<uint8_t*>(&bits));
      mask |= bits << word;
    }
    a += 128;
    b += 128;
  }
}

}  // namespace
}  // namespace rdmad::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rdmad {
namespace {

static_assert(std::endian::native == std::endian::little);

HWY_EXPORT(CompareWords);

constexpr size_t kWordsOfMask = 64;
constexpr size_t kBytesOfMask = 2 * kWordsOfMask;
constexpr size_t kMasksAtOnce =
    64;  // What they cover is still in the first-level cache afterwards.
constexpr size_t kLongestSkip = 255;
constexpr int8_t kLiteral = -128;

struct Record {
  uint8_t skip;
  int8_t step;
  uint16_t literal;  // Left out unless the step says so.
};
constexpr size_t kShortRecordBytes = 2;

uint16_t LoadWord(std::span<const std::byte> bytes, size_t index) {
  if ((2 * index) + 1 == bytes.size()) return std::to_integer<uint16_t>(bytes.back());
  uint16_t word = 0;
  std::memcpy(&word, &bytes[2 * index], sizeof(word));
  return word;
}

void StoreWord(std::span<std::byte> bytes, size_t index, uint16_t word) {
  if ((2 * index) + 1 == bytes.size()) {
    bytes.back() = static_cast<std::byte>(word);
  } else {
    std::memcpy(&bytes[2 * index], &word, sizeof(word));
  }
}

// Judges from a sample of words, so that dense change costs no pass over the bytes. The sample
// must overshoot the room by a quarter of the piece, which is over five standard deviations.
bool IsPlainlyTooDense(std::span<const std::byte> base, std::span<const std::byte> changed,
                       size_t room_bytes) {
  constexpr uint32_t kSamples = 128;
  constexpr uint32_t kGoldenStep = 0x9E3779B9;  // Spreads them evenly, and in step with no row.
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

class DeltaWriter {
 public:
  explicit DeltaWriter(std::span<std::byte> room) : room_(room) {}

  // Words come in order. Returns false if there is no room.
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
  // It always writes a whole record, and so has no branch on the kind to mispredict.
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

std::optional<std::span<std::byte>> EncodeDelta(std::span<const std::byte> base,
                                                std::span<const std::byte> changed,
                                                std::span<std::byte> room) {
  RDMAD_CHECK(base.size() == changed.size());
  if (IsPlainlyTooDense(base, changed, room.size())) return std::nullopt;
  DeltaWriter writer(room);
  const auto add = [&](size_t word) {
    return writer.Add(word, LoadWord(base, word), LoadWord(changed, word));
  };
  std::array<uint64_t, kMasksAtOnce> storage;
  size_t word = 0;
  while (const size_t count = std::min(kMasksAtOnce, (base.size() - (2 * word)) / kBytesOfMask)) {
    const auto masks = std::span(storage).first(count);
    HWY_DYNAMIC_DISPATCH(CompareWords)(&base[2 * word], &changed[2 * word], masks);
    for (uint64_t mask : masks) {
      for (; mask != 0; mask &= mask - 1) {
        if (!add(word + std::countr_zero(mask))) return std::nullopt;
      }
      word += kWordsOfMask;
    }
  }
  for (; word < CeilDiv(base.size(), 2); ++word) {
    if (LoadWord(base, word) != LoadWord(changed, word) && !add(word)) return std::nullopt;
  }
  return writer.written();
}

bool ApplyDelta(std::span<const std::byte> delta, std::span<std::byte> bytes) {
  const size_t words = CeilDiv(bytes.size(), 2);
  for (size_t word = 0; !delta.empty(); ++word) {
    Record record = {};
    if (delta.size() >= sizeof(record)) {
      std::memcpy(&record, delta.data(), sizeof(record));
    } else {
      std::memcpy(&record, delta.data(), delta.size());
    }
    const bool is_literal = record.step == kLiteral;
    const size_t size = is_literal ? sizeof(record) : kShortRecordBytes;
    word += record.skip;
    if (size > delta.size() || word >= words) return false;
    const auto stepped = static_cast<uint16_t>(LoadWord(bytes, word) + record.step);
    StoreWord(bytes, word, is_literal ? record.literal : stepped);
    delta = delta.subspan(size);
  }
  return true;
}

}  // namespace rdmad
#endif
