#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace rdmad {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;
inline constexpr uint64_t kTiB = 1024 * kGiB;

inline constexpr uint64_t kPageBytes = 4 * kKiB;  // The smallest page size of any system.

constexpr uint64_t CeilDiv(uint64_t value, uint64_t divisor) {
  return (value / divisor) + (value % divisor == 0 ? 0 : 1);
}

constexpr uint64_t RoundUp(uint64_t value, uint64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// Parses "8GiB", "512M", "1.5 GB" or "4096". K, M, G and T, alone or with "i" or "iB", are powers
// of 1024; KB, MB, GB and TB are powers of 1000. Case does not matter.
absl::StatusOr<uint64_t> ParseSize(absl::string_view text);

// "1.11 GiB".
std::string FormatBytes(uint64_t bytes);

// "3.2 GB/s", in powers of 1000, as links are rated.
std::string FormatRate(uint64_t bytes, absl::Duration elapsed);

// "2.5 s" or "40 ms".
std::string FormatSeconds(absl::Duration duration);

}  // namespace rdmad
