#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"

namespace rdmad {

// The element types of safetensors. New types are added at the end, so the values are stable.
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

// Returns the name that safetensors uses, such as "BF16".
absl::string_view DTypeName(DType dtype);
// The inverse of DTypeName. Returns nullopt for an unknown name.
std::optional<DType> ParseDType(absl::string_view name);

// Returns the width of one element in bits. The 4-bit and 6-bit types are packed with no padding.
int DTypeBits(DType dtype);

}  // namespace rdmad
