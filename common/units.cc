#include "common/units.h"

#include <array>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad {
namespace {

std::optional<double> BytesPerUnit(absl::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = absl::string_view("kmgt").find(unit[0]);
  if (prefix == absl::string_view::npos) return std::nullopt;
  const auto power = static_cast<double>(prefix + 1);
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, power);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<uint64_t> ParseSize(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const absl::string_view size = lower;
  const absl::string_view digits = size.substr(0, size.find_first_not_of("0123456789."));
  const std::optional<double> unit =
      BytesPerUnit(absl::StripAsciiWhitespace(size.substr(digits.size())));
  double count = 0;
  if (!unit || !absl::SimpleAtod(digits, &count)) {
    return InvalidArgument("%s is not a size; write one such as 8GiB or 512M", Quote(text));
  }
  if (count * *unit >= 0x1p62) {
    return InvalidArgument("%s is too large a size; write one such as 8GiB", Quote(text));
  }
  return static_cast<uint64_t>(count * *unit);
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < kKiB) return absl::StrFormat("%d B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double count = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; count >= 1024; ++unit) count /= 1024;
  return absl::StrFormat("%.*f %s", count < 10 ? 2 : 1, count, kUnits[unit]);
}

std::string FormatRate(uint64_t bytes, absl::Duration elapsed) {
  if (elapsed <= absl::ZeroDuration()) return "- MB/s";
  const double rate = static_cast<double>(bytes) / absl::ToDoubleSeconds(elapsed);
  return rate >= 1e9 ? absl::StrFormat("%.2f GB/s", rate / 1e9)
                     : absl::StrFormat("%.1f MB/s", rate / 1e6);
}

std::string FormatSeconds(absl::Duration duration) {
  if (duration < absl::Seconds(1)) {
    return absl::StrFormat("%.0f ms", absl::ToDoubleMilliseconds(duration));
  }
  return absl::StrFormat("%.1f s", absl::ToDoubleSeconds(duration));
}

}  // namespace rdmad
