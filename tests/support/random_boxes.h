#pragma once

// Random shapes and boxes, and the slow, obvious way of moving elements, for property tests.

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/box.h"

namespace rdmad::test {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % static_cast<uint64_t>(most - least + 1));
  }
  bool OneIn(int count) { return Between(1, count) == 1; }
  DType AnyDType() { return static_cast<DType>(Between(0, static_cast<int>(DType::kF4))); }

  std::vector<std::byte> Bytes(size_t count) {
    std::vector<std::byte> bytes(count);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(engine_());
    return bytes;
  }

  // Up to five dimensions, now and then empty, with rows of whole bytes.
  Dims Shape(DType dtype) {
    Dims shape(Between(DTypeBits(dtype) < 8 ? 1 : 0, 5));
    for (int64_t& size : shape) size = OneIn(30) ? 0 : Between(1, 6);
    if (!shape.empty()) shape.back() *= Granule(dtype, shape, shape.size() - 1);
    return shape;
  }

  Box BoxIn(DType dtype, const Box& outer) {
    Box box = outer;
    for (size_t d = 0; d < box.dimensions(); ++d) {
      if (OneIn(3)) continue;
      const int64_t granule = Granule(dtype, outer.extent, d);
      const int64_t skipped = Between(0, std::max<int64_t>((outer.extent[d] / granule) - 1, 0));
      const int64_t room = (outer.extent[d] / granule) - skipped;
      box.offset[d] += skipped * granule;
      box.extent[d] = (OneIn(20) || room == 0 ? 0 : Between(1, room)) * granule;
    }
    return box;
  }

  // Packed types may be cut only between bytes.
  static int64_t Granule(DType dtype, DimsView shape, size_t d) {
    return DTypeBits(dtype) < 8 && d + 1 == shape.size() ? 4 : 1;
  }

  std::mt19937_64& engine() { return engine_; }

 private:
  std::mt19937_64 engine_;
};

inline void ForEachIndex(const Box& box, absl::FunctionRef<void(const Dims&)> visit) {
  for (int64_t n = 0; n < box.Elements(); ++n) {
    Dims index = box.offset;
    int64_t rest = n;
    for (size_t d = box.dimensions(); d-- > 0; rest /= box.extent[d])
      index[d] += rest % box.extent[d];
    visit(index);
  }
}

// Where the element at `index` lies in memory that holds `box`.
inline int64_t PositionOf(const Dims& index, const Box& box, DimsView strides) {
  int64_t position = 0;
  for (size_t d = 0; d < index.size(); ++d) position += (index[d] - box.offset[d]) * strides[d];
  return position;
}

// One bit at a time.
inline void CopyElement(DType dtype, const std::byte* source, int64_t from, std::byte* target,
                        int64_t to) {
  for (int64_t bit = 0, bits = DTypeBits(dtype); bit < bits; ++bit) {
    const int64_t in = (from * bits) + bit;
    const int64_t out = (to * bits) + bit;
    const std::byte mask = std::byte{1} << (out % 8);
    const bool set = ((source[in / 8] >> (in % 8)) & std::byte{1}) != std::byte{0};
    target[out / 8] = set ? target[out / 8] | mask : target[out / 8] & ~mask;
  }
}

// The dense bytes of `box`, from those of the whole tensor.
inline std::vector<std::byte> NaiveSlice(DType dtype, DimsView shape,
                                         const std::vector<std::byte>& whole, const Box& box) {
  std::vector<std::byte> slice(ByteCount(dtype, box));
  const Box all = Box::Whole(shape);
  const Dims strides = DenseStrides(shape);
  int64_t next = 0;
  ForEachIndex(box, [&](const Dims& index) {
    CopyElement(dtype, whole.data(), PositionOf(index, all, strides), slice.data(), next++);
  });
  return slice;
}

}  // namespace rdmad::test
