#include "client/rdmactl/file_series.h"

#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

constexpr absl::string_view kDigits = "0123456789";

bool ConsumeLastNumber(absl::string_view& text, int& number) {
  const size_t start = text.find_last_not_of(kDigits) + 1;
  if (!absl::SimpleAtoi(text.substr(start), &number)) return false;
  text = text.substr(0, start);
  return true;
}

// The lowest number from `first` on that is not among `numbers`.
int FirstAbsent(const std::set<int>& numbers, int first) {
  while (numbers.contains(first)) ++first;
  return first;
}

absl::Status CheckSeries(const std::string& example, int total, const std::set<int>& numbers) {
  const int first = numbers.contains(0) ? 0 : 1;
  const int absent = FirstAbsent(numbers, first);
  if (absent - first >= total) return absl::OkStatus();
  return NotFound(
      "it has only %d of a series of %d files, and lacks number %d beside %s; get the rest, or "
      "name one file",
      numbers.size(), total, absent, Quote(example));
}

}  // namespace

FileName FileName::Parse(absl::string_view name) {
  const absl::string_view whole = absl::StripSuffix(name, kSafetensorsSuffix);
  absl::string_view rest = whole;
  FileName file;
  if (!ConsumeLastNumber(rest, file.total) || !absl::ConsumeSuffix(&rest, "-of-") ||
      !ConsumeLastNumber(rest, file.number)) {
    return {.stem = std::string(whole)};
  }
  if (!absl::ConsumeSuffix(&rest, "-")) absl::ConsumeSuffix(&rest, "_");
  if (absl::string_view ranked = rest; absl::ConsumePrefix(&ranked, "shard-")) {
    const size_t dash = ranked.find('-');
    int rank = 0;
    if (dash != absl::string_view::npos && absl::SimpleAtoi(ranked.substr(0, dash), &rank)) {
      file.rank = rank;
      rest = ranked.substr(dash + 1);
    }
  }
  file.stem = std::string(rest);
  return file;
}

absl::Status CheckNumbering(const std::set<std::string>& files, const std::set<int>& idle_ranks) {
  // Keyed by stem and total. A DCP rank writes only the files of a series for which it has tensors,
  // so all ranks' numbers count together.
  std::map<std::pair<std::string, int>, std::pair<std::string, std::set<int>>> all_series;
  std::set<int> ranks = idle_ranks;
  for (const std::string& name : files) {
    const FileName file = FileName::Parse(name);
    if (file.rank) ranks.insert(*file.rank);
    if (file.total == 0) continue;
    auto& [example, numbers] = all_series[{file.stem, file.total}];
    if (example.empty()) example = name;
    numbers.insert(file.number);
  }
  if (const int absent = FirstAbsent(ranks, 1); !ranks.empty() && absent < *ranks.rbegin()) {
    return NotFound(
        "it has files of shard-%05d, but lacks shard-%05d; get every rank's files, or renumber the "
        "later ones if that rank had nothing to save",
        *ranks.rbegin(), absent);
  }
  for (const auto& [key, found] : all_series) {
    RDMAD_RETURN_IF_ERROR(CheckSeries(found.first, key.second, found.second));
  }
  return absl::OkStatus();
}

}  // namespace rdmad::ctl
