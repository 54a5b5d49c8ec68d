#pragma once

// The lossless difference between two buffers of one size, for when few of their bytes differ.
//
// A buffer is read as little-endian 16-bit words, the last padded with a zero. A delta is a list
// of two-byte records: how many words to pass over, from 0 to 255, and a signed step to add to the
// next. A step of -128 means that the word itself follows. So a bf16 weight that an optimiser has
// nudged costs two bytes, any other change four, and equal buffers have an empty delta.

#include <cstddef>
#include <optional>
#include <span>

namespace rdmad {

// Whether a sample of the words says that a delta would be far larger than `room_bytes`.
bool IsPlainlyTooDense(std::span<const std::byte> base, std::span<const std::byte> changed,
                       size_t room_bytes);

// Returns the part of `room` that it filled. Gives up as soon as that proves too small, or at once
// if the change is plainly too dense.
std::optional<std::span<std::byte>> EncodeDelta(std::span<const std::byte> base,
                                                std::span<const std::byte> changed,
                                                std::span<std::byte> room);

// Applies a delta to its base as that passes by. Any input is safe.
class DeltaReader {
 public:
  explicit DeltaReader(std::span<const std::byte> delta) : rest_(delta) {}

  // `window` holds the next bytes of the base. Only the last may have an odd size.
  void Patch(std::span<std::byte> window);

  // False after the last window if the delta is not one for a buffer of that size.
  bool finished() const { return rest_.empty(); }

 private:
  std::span<const std::byte> rest_;
  ptrdiff_t next_ = 0;  // The word that the next skip counts from, in the next window.
};

// `bytes` holds the base. Any input is safe: one that is not a delta for this size gives false,
// and leaves `bytes` partly changed.
[[nodiscard]] bool ApplyDelta(std::span<const std::byte> delta, std::span<std::byte> bytes);

}  // namespace rdmad
