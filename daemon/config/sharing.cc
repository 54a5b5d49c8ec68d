#include "daemon/config/sharing.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::config {
namespace {

// At a lower rate, peers would time out while waiting for one batch of pieces.
constexpr double kLeastRate = 1e6;

absl::StatusOr<memory::Quota> ParseQuota(absl::string_view rule) {
  const size_t equals = rule.rfind('=');
  if (equals == absl::string_view::npos) {
    return InvalidArgument("%s names no namespace; write one such as team-a=64GiB or '*=16GiB'",
                           Quote(rule));
  }
  const absl::string_view scope = absl::StripAsciiWhitespace(rule.substr(0, equals));
  const std::pair<std::string, std::string> names = absl::StrSplit(scope, absl::MaxSplits('/', 1));
  memory::Quota quota = {names.first, names.second};
  RDMAD_RETURN_IF_ERROR(CheckName("namespace", quota.name_space));
  if (absl::StrContains(scope, '/')) {
    RDMAD_RETURN_IF_ERROR(CheckCompoundName("model name", quota.model));
  }
  for (const std::string& name : {quota.name_space, quota.model}) {
    if (name == "*" || !absl::StrContains(name, '*')) continue;
    return InvalidArgument("%s is a pattern; give a whole name, or * alone", Quote(name));
  }
  RDMAD_ASSIGN_OR_RETURN(quota.bytes, ParseSize(rule.substr(equals + 1)));
  if (quota.bytes == 0 || quota.bytes >= kPageBytes) return quota;
  return InvalidArgument("%s is less than one page; give a unit, as in 8GiB", Quote(rule));
}

}  // namespace

absl::StatusOr<std::vector<memory::Quota>> ParseQuotas(const std::string& text) {
  std::vector<memory::Quota> quotas;
  for (const absl::string_view rule : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    RDMAD_ASSIGN_OR_RETURN(quotas.emplace_back(), ParseQuota(rule));
  }
  return quotas;
}

absl::StatusOr<double> ParseRate(const std::string& text) {
  absl::string_view rest = absl::StripAsciiWhitespace(text);
  if (rest == "0") return 0;
  // Bits and bytes differ eightfold, and only by case, so the unit must be spelt out.
  if (absl::EndsWithIgnoreCase(rest, "/s") || absl::EndsWith(rest, "ps")) rest.remove_suffix(2);
  const bool in_bits = absl::ConsumeSuffix(&rest, "bit") || absl::ConsumeSuffix(&rest, "b");
  const bool has_unit = in_bits || absl::ConsumeSuffix(&rest, "B");
  const absl::StatusOr<uint64_t> count = ParseSize(absl::StrCat(rest, "B"));
  if (!has_unit || !count.ok() || absl::EndsWithIgnoreCase(rest, "b")) {
    return InvalidArgument("%s is not a rate; write bits as in 100Gb/s, or bytes as in 12GB/s",
                           Quote(text));
  }
  const double rate = static_cast<double>(*count) / (in_bits ? 8 : 1);
  if (rate >= kLeastRate) return rate;
  return InvalidArgument("%s is less than 1 MB/s; give at least that, or 0 for no limit",
                         Quote(text));
}

}  // namespace rdmad::config
