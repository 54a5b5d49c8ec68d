#include "kernels/cast.h"

#include <cstring>

#include "kernels/float_bits.h"

// Highway includes this file again for each instruction set, and picks one at run time. Highway's
// own conversions round differently on different sets, so we use float_bits.h and let the compiler
// vectorise it.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cast.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rdmad::HWY_NAMESPACE {
namespace {

template <typename From, typename To>
void Convert(const Rows& rows) {
  using Source = typename From::Storage;
  using Target = typename To::Storage;
  const size_t elements = rows.size_bytes / sizeof(Target);
  for (int64_t row = 0; row < rows.count; ++row) {
    const std::byte* HWY_RESTRICT source = rows.source + (row * rows.source_stride_bytes);
    std::byte* HWY_RESTRICT target = rows.target + (row * rows.target_stride_bytes);
    for (size_t i = 0; i < elements; ++i) {
      Source given = 0;
      std::memcpy(&given, source + (i * sizeof(Source)), sizeof(Source));
      const auto converted = static_cast<Target>(To::FromF32(From::ToF32(given)));
      std::memcpy(target + (i * sizeof(Target)), &converted, sizeof(Target));
    }
  }
}

template <typename From>
void ConvertTo(DType to, const Rows& rows) {
  if (to == DType::kF32) {
    Convert<From, F32Bits>(rows);
  } else if (to == DType::kBF16) {
    Convert<From, BF16Bits>(rows);
  } else {
    Convert<From, F16Bits>(rows);
  }
}

[[maybe_unused]] void CastEachRow(Cast cast, const Rows& rows) {
  if (cast.from == DType::kF32) {
    ConvertTo<F32Bits>(cast.to, rows);
  } else if (cast.from == DType::kBF16) {
    ConvertTo<BF16Bits>(cast.to, rows);
  } else {
    ConvertTo<F16Bits>(cast.to, rows);
  }
}

}  // namespace
}  // namespace rdmad::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rdmad {

HWY_EXPORT(CastEachRow);

void CastRows(Cast cast, const Rows& rows) { HWY_DYNAMIC_DISPATCH(CastEachRow)(cast, rows); }

}  // namespace rdmad
#endif
