#include "rdmad/dtype.h"

#include <array>

namespace rdmad {
namespace {

struct Traits {
  absl::string_view name;
  int bits;
};

// In the order of the enumerators.
constexpr auto kTraits = std::to_array<Traits>({
    {"BOOL", 8},        {"U8", 8},      {"I8", 8},          {"U16", 16},    {"I16", 16},
    {"U32", 32},        {"I32", 32},    {"U64", 64},        {"I64", 64},    {"F16", 16},
    {"BF16", 16},       {"F32", 32},    {"F64", 64},        {"C64", 64},    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8}, {"F8_E5M2", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F6_E2M3", 6},
    {"F6_E3M2", 6},     {"F4", 4},
});
static_assert(kTraits.size() == static_cast<size_t>(DType::kF4) + 1);

}  // namespace

absl::string_view DTypeName(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)).name; }

int DTypeBits(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)).bits; }

std::optional<DType> ParseDType(absl::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace rdmad
