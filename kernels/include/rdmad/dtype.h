#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"

namespace rdmad {

// The element types of safetensors. New ones are added at the end.
enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kF8E4M3,
  kF8E4M3Fnuz,
  kF8E5M2,
  kF8E5M2Fnuz,
  kF8E8M0,
  kF6E2M3,
  kF6E3M2,
  kF4,
};

// The name that safetensors uses, such as "BF16".
absl::string_view DTypeName(DType dtype);
std::optional<DType> ParseDType(absl::string_view name);

// The width of one element. The 4-bit and 6-bit types are packed, with no padding.
int DTypeBits(DType dtype);

}  // namespace rdmad
