#include "daemon/config/spelling.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "daemon/config/settings.h"

namespace rdmad::config {
namespace {

size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string NearestSetting(absl::string_view typed) {
  const std::string name = absl::AsciiStrToLower(typed);
  std::string nearest;
  size_t least = SIZE_MAX;
  for (const Setting& setting : AllSettings()) {
    const size_t distance = EditDistance(name, setting.name);
    const bool overlaps = name.size() > 2 && (absl::StrContains(setting.name, name) ||
                                              absl::StrContains(name, setting.name));
    if (distance >= least || (!overlaps && 3 * distance > name.size() + 2)) continue;
    least = distance;
    nearest = setting.name;
  }
  return nearest;
}

}  // namespace rdmad::config
