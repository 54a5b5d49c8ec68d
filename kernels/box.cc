#include "kernels/box.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status.h"

namespace rdmad {
namespace {

bool FillsBytes(DType dtype, int64_t elements) { return elements * DTypeBits(dtype) % 8 == 0; }

}  // namespace

Box Box::Whole(DimsView shape) { return {Dims(shape.size(), 0), ToDims(shape)}; }

int64_t Box::Elements() const {
  int64_t elements = 1;
  for (const int64_t size : extent) elements *= size;
  return elements;
}

bool Box::Contains(const Box& inner) const {
  if (inner.offset.size() != dimensions() || inner.extent.size() != dimensions()) return false;
  for (size_t d = 0; d < dimensions(); ++d) {
    // `inner` may be unchecked, so do no arithmetic on its values until they are known to be in
    // range.
    if (inner.offset[d] < offset[d] || inner.offset[d] > end(d) || inner.extent[d] < 0 ||
        inner.extent[d] > end(d) - inner.offset[d]) {
      return false;
    }
  }
  return true;
}

std::string Box::ToString() const {
  std::string text = "[";
  for (size_t d = 0; d < dimensions(); ++d) {
    absl::StrAppend(&text, d == 0 ? "" : ", ", offset[d], ":", end(d));
  }
  return text + "]";
}

std::string FormatShape(DimsView shape) {
  const bool too_many = shape.size() > kMaxDimensions;
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kMaxDimensions), ", "),
                      too_many ? ", ...]" : "]");
}

absl::Status CheckShape(DType dtype, DimsView shape) {
  if (shape.size() > kMaxDimensions) {
    return InvalidArgument("its shape has %d dimensions, and the limit is %d", shape.size(),
                           kMaxDimensions);
  }
  // Count a size of zero as one, so that it cannot hide an overflow among the other dimensions.
  int64_t room = kMaxTensorElements;
  for (const int64_t size : shape) {
    if (size < 0) return InvalidArgument("its shape %s has a negative size", FormatShape(shape));
    room /= std::max<int64_t>(size, 1);
    if (room == 0) {
      return InvalidArgument("its shape %s overflows the limit of 2^48 elements",
                             FormatShape(shape));
    }
  }
  if (!FillsBytes(dtype, Box::Whole(shape).Elements())) {
    return InvalidArgument("its shape %s of %s does not fill a whole number of bytes",
                           FormatShape(shape), DTypeName(dtype));
  }
  return absl::OkStatus();
}

absl::Status CheckBox(DType dtype, DimsView shape, const Box& box) {
  const Box whole = Box::Whole(shape);
  if (!whole.Contains(box)) {
    return InvalidArgument(
        "a shard of shape %s at offset %s is out of range of its global shape %s; check the "
        "shard's offset and global shape",
        FormatShape(box.extent), FormatShape(box.offset), FormatShape(shape));
  }
  if (DTypeBits(dtype) % 8 == 0 || box == whole || box.Elements() == 0) return absl::OkStatus();
  if (!FillsBytes(dtype, shape.back()) || !FillsBytes(dtype, box.offset.back()) ||
      !FillsBytes(dtype, box.extent.back())) {
    return InvalidArgument(
        "box %s of shape %s cuts through a byte of packed %s; cut the last dimension on whole "
        "bytes, or leave the tensor whole",
        box.ToString(), FormatShape(shape), DTypeName(dtype));
  }
  return absl::OkStatus();
}

Dims DenseStrides(DimsView shape) {
  Dims strides(shape.size(), 1);
  for (size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

uint64_t ByteCount(DType dtype, const Box& box) {
  return static_cast<uint64_t>(box.Elements() * DTypeBits(dtype) / 8);
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common;
  for (size_t d = 0; d < a.dimensions(); ++d) {
    const int64_t begin = std::max(a.offset[d], b.offset[d]);
    const int64_t end = std::min(a.end(d), b.end(d));
    if (begin >= end) return std::nullopt;
    common.offset.push_back(begin);
    common.extent.push_back(end - begin);
  }
  return common;
}

std::optional<uint64_t> ContiguousByteOffset(DType dtype, const Box& outer, const Box& inner) {
  int64_t first = 0;
  int64_t last = 0;
  for (size_t d = 0; d < outer.dimensions(); ++d) {
    first = (first * outer.extent[d]) + (inner.offset[d] - outer.offset[d]);
    last = (last * outer.extent[d]) + (inner.end(d) - 1 - outer.offset[d]);
  }
  if (last - first + 1 != inner.Elements() || !FillsBytes(dtype, first)) return std::nullopt;
  return static_cast<uint64_t>(first * DTypeBits(dtype) / 8);
}

Interval Chunk(int64_t size, int64_t count, int64_t index) {
  const int64_t share = (size / count) + (size % count == 0 ? 0 : 1);
  const int64_t offset = std::min(share * index, size);
  return {offset, std::min(share, size - offset)};
}

}  // namespace rdmad
