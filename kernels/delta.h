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

// Returns the part of `room` that it filled. Gives up as soon as that proves too small, or at once
// if a sample of the words says that it is far too small.
std::optional<std::span<std::byte>> EncodeDelta(std::span<const std::byte> base,
                                                std::span<const std::byte> changed,
                                                std::span<std::byte> room);

// `bytes` holds the base. Any input is safe: one that is not a delta for this size gives false,
// and leaves `bytes` partly changed.
[[nodiscard]] bool ApplyDelta(std::span<const std::byte> delta, std::span<std::byte> bytes);

}  // namespace rdmad
