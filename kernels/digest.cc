#include "kernels/digest.h"

#include <algorithm>
#include <cstring>

namespace rdmad {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// SplitMix64's finaliser. It is a bijection, so one changed value always changes the sum.
uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EB;
  return x ^ (x >> 31U);
}

template <typename Unit>
uint64_t DigestRun(const std::byte* data, uint64_t first_byte, uint64_t size_bytes) {
  uint64_t sum = 0;
  uint64_t salt = first_byte / sizeof(Unit) * kGolden;
  for (const std::byte* end = data + size_bytes; data != end; data += sizeof(Unit)) {
    Unit value;
    std::memcpy(&value, data, sizeof(Unit));
    salt += kGolden;
    sum += Mix(salt ^ value);
  }
  return sum;
}

auto ChooseUnit(int bits) {
  if (bits == 64) return DigestRun<uint64_t>;
  if (bits == 32) return DigestRun<uint32_t>;
  return bits == 16 ? DigestRun<uint16_t> : DigestRun<uint8_t>;
}

}  // namespace

uint64_t DigestOf(DType dtype, DimsView shape, const Box& box, const std::byte* dense) {
  const int64_t elements = box.Elements();
  if (elements == 0) return 0;
  // Each contiguous run covers the dimensions from `outer` on.
  size_t outer = box.dimensions();
  int64_t run = 1;
  for (bool whole = true; outer > 0 && whole; whole = box.extent[outer] == shape[outer]) {
    run *= box.extent[--outer];
  }
  const int bits = DTypeBits(dtype);
  const auto digest_run = ChooseUnit(bits);
  const Dims strides = DenseStrides(shape);
  const int64_t run_bytes = run * bits / 8;
  uint64_t sum = 0;
  for (int64_t index = 0; index < elements / run; ++index) {
    int64_t first = outer < shape.size() ? box.offset[outer] * strides[outer] : 0;
    int64_t rest = index;
    for (size_t d = outer; d-- > 0; rest /= box.extent[d]) {
      first += (box.offset[d] + (rest % box.extent[d])) * strides[d];
    }
    sum += digest_run(dense + (index * run_bytes), first * bits / 8, run_bytes);
  }
  return sum;
}

}  // namespace rdmad
