#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/copy.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {

// Random bytes that hold a box, with its dimensions in any order, padded, and some reversed.
struct StridedBuffer {
  StridedBuffer(Dice& dice, DType dtype, Box held)
      : box(std::move(held)), strides(box.dimensions()) {
    const bool packed = DTypeBits(dtype) < 8;  // Then the last dimension must stay as it is.
    std::vector<size_t> order(box.dimensions());
    std::iota(order.rbegin(), order.rend(), 0);
    if (dice.OneIn(2)) std::shuffle(order.begin() + (packed ? 1 : 0), order.end(), dice.engine());
    int64_t elements = 1;
    for (const size_t d : order) {
      const int64_t granule = Dice::Granule(dtype, box.extent, d);
      const bool reversed = granule == 1 && dice.OneIn(8);
      strides[d] = reversed ? -elements : elements;
      if (reversed) first += std::max<int64_t>(box.extent[d] - 1, 0) * elements;
      elements *= std::max(box.extent[d], granule) + (dice.OneIn(4) ? granule : 0);
    }
    bytes = dice.Bytes(elements * DTypeBits(dtype) / 8);
    data = bytes.data() + (first * DTypeBits(dtype) / 8);
  }

  View view() const { return {data, box, strides}; }

  Box box;
  Dims strides;
  int64_t first = 0;
  std::vector<std::byte> bytes;
  std::byte* data = nullptr;
};

}  // namespace rdmad::test
