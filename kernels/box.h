#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "common/units.h"
#include "rdmad/dtype.h"

namespace rdmad {

// One number for each dimension: a shape, an offset or strides. A scalar has none.
using Dims = absl::InlinedVector<int64_t, 4>;
using DimsView = absl::Span<const int64_t>;

inline constexpr size_t kMaxDimensions = 64;
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 48U;

// Each shard in a part, and each box in a piece, starts on a multiple of this. Padding is zero.
inline constexpr uint64_t kShardAlignmentBytes = 16;

// A part with no arrangement has one checksum for each block of this size.
inline constexpr uint64_t kPartBlockBytes = uint64_t{2} << 20U;

// A rectangular slice of a global tensor: an offset and an extent in each dimension.
//
// Untrusted boxes must pass CheckShape and CheckBox first. The other functions in this file rely on
// that to avoid overflow.
struct Box {
  Dims offset;
  Dims extent;

  static Box Whole(DimsView shape);

  size_t dimensions() const { return extent.size(); }
  int64_t end(size_t dimension) const { return offset[dimension] + extent[dimension]; }
  int64_t Elements() const;
  bool Contains(const Box& inner) const;
  std::string ToString() const;  // "[0:4, 8:16]"

  friend bool operator==(const Box& a, const Box& b) = default;
  friend bool operator<(const Box& a, const Box& b) {
    return a.offset != b.offset ? a.offset < b.offset : a.extent < b.extent;
  }
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Box& box) {
    return Hash::combine(std::move(hash), box.offset, box.extent);
  }
};

template <typename Range>
Dims ToDims(const Range& range) {
  return Dims(range.begin(), range.end());
}

// For any message with repeated fields `offset` and `extent`.
template <typename Message>
Box ReadBox(const Message& message) {
  return {ToDims(message.offset()), ToDims(message.extent())};
}
template <typename Message>
void WriteBox(const Box& box, Message& message) {
  message.mutable_offset()->Add(box.offset.begin(), box.offset.end());
  message.mutable_extent()->Add(box.extent.begin(), box.extent.end());
}

std::string FormatShape(DimsView shape);  // "[4, 8]"

// Checks that a tensor of this shape is within the limits and fills a whole number of bytes.
absl::Status CheckShape(DType dtype, DimsView shape);

// Checks that `box` lies inside a checked `shape`, and that it does not cut through a byte.
absl::Status CheckBox(DType dtype, DimsView shape, const Box& box);

// The strides, in elements, of a row-major tensor with no gaps.
Dims DenseStrides(DimsView shape);

// The size of `box` when stored densely.
uint64_t ByteCount(DType dtype, const Box& box);

// The elements that both boxes hold, if there are any.
std::optional<Box> Intersect(const Box& a, const Box& b);

// Returns the byte offset of `inner` in a dense row-major `outer`, if it is contiguous there.
std::optional<uint64_t> ContiguousByteOffset(DType dtype, const Box& outer, const Box& inner);

struct Interval {
  int64_t offset = 0;
  int64_t extent = 0;
  bool operator==(const Interval&) const = default;
};

// Returns share `index` of `size` elements cut `count` ways, as torch.chunk and FSDP cut them.
// Shares have ceil(size / count) elements until the elements run out, and later shares are empty.
Interval Chunk(int64_t size, int64_t count, int64_t index);

}  // namespace rdmad
