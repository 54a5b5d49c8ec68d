#include "kernels/digest.h"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

namespace rdmad {
namespace {

const std::byte* BytesOf(const auto& values) {
  return reinterpret_cast<const std::byte*>(values.data());
}

TEST(Digest, AddsUpOverEveryCutOfEveryDimension) {
  const Dims shape = {3, 4, 5};
  const auto digest = [&](const Box& box) {
    std::vector<uint16_t> values;
    for (int64_t i = box.offset[0]; i < box.end(0); ++i) {
      for (int64_t j = box.offset[1]; j < box.end(1); ++j) {
        for (int64_t k = box.offset[2]; k < box.end(2); ++k)
          values.push_back((i * 20) + (j * 5) + k);
      }
    }
    return DigestOf(DType::kBF16, shape, box, BytesOf(values));
  };
  for (size_t d = 0; d < shape.size(); ++d) {
    for (int64_t cut = 0; cut <= shape[d]; ++cut) {
      Box low = Box::Whole(shape);
      Box high = low;
      low.extent[d] = high.offset[d] = cut;
      high.extent[d] -= cut;
      EXPECT_EQ(digest(low) + digest(high), digest(Box::Whole(shape))) << low.ToString();
    }
  }
}

TEST(Digest, NoticesASwapAndAMoveOfZeros) {
  const Dims shape = {4};
  const auto digest = [&](const std::vector<uint32_t>& values, int64_t offset) {
    return DigestOf(DType::kF32, shape, {{offset}, {2}}, BytesOf(values));
  };
  EXPECT_NE(digest({1, 2}, 0), digest({2, 1}, 0));
  EXPECT_NE(digest({0, 0}, 0), digest({0, 0}, 2));
}

// Clients of every release must agree with the daemon. This is SplitMix64's first output for seed
// 0.
TEST(Digest, NeverChanges) {
  EXPECT_EQ(DigestOf(DType::kU8, {}, {}, BytesOf(std::vector<uint8_t>{0})), 0xE220A8397B1DCDAFU);
}

}  // namespace
}  // namespace rdmad
