#pragma once

// A lossless encoding of the difference between two buffers of equal size, for when few bytes
// differ.
//
// A buffer is read as little-endian 16-bit words, and an odd last byte is padded with a zero. A
// delta is a list of two-byte records: how many words to skip, from 0 to 255, and a signed step to
// add to the next word. A step of -128 means that the new word follows literally. So a bf16 weight
// that an optimiser has nudged costs two bytes, any other change costs four, and equal buffers have
// an empty delta.

#include <cstddef>
#include <optional>
#include <span>

namespace rdmad {

// Samples the words, and returns true if a delta would be far larger than `room_bytes`.
bool IsPlainlyTooDense(std::span<const std::byte> base, std::span<const std::byte> changed,
                       size_t room_bytes);

// Writes the delta to `room`, and returns the part that it filled. Returns nullopt as soon as
// `room` proves too small, or at once if IsPlainlyTooDense.
std::optional<std::span<std::byte>> EncodeDelta(std::span<const std::byte> base,
                                                std::span<const std::byte> changed,
                                                std::span<std::byte> room);

// Applies a delta to its base, one window at a time. A malformed delta is safe.
class DeltaReader {
 public:
  explicit DeltaReader(std::span<const std::byte> delta) : rest_(delta) {}

  // Patches the next bytes of the base in place. Only the last window may have an odd size.
  void Patch(std::span<std::byte> window);

  // Whether every record has been applied. If not, after the last window, the delta is malformed or
  // for another size.
  bool finished() const { return rest_.empty(); }

 private:
  std::span<const std::byte> rest_;
  ptrdiff_t next_ = 0;  // The word from which the next skip counts, relative to the next window.
};

// Patches `bytes`, which holds the base, in place. For a delta that is malformed or for another
// size, returns false and leaves `bytes` partly changed.
[[nodiscard]] bool ApplyDelta(std::span<const std::byte> delta, std::span<std::byte> bytes);

}  // namespace rdmad
