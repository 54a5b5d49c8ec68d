#include "client/rdmactl/sharding.h"

#include <fnmatch.h>

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {

absl::StatusOr<Sharding> Sharding::Parse(const std::string& shard,
                                         const std::vector<std::string>& splits) {
  Sharding sharding;
  const std::pair<std::string, std::string> numbers =
      absl::StrSplit(shard, absl::MaxSplits('/', 1));
  if (!shard.empty() && (!absl::SimpleAtoi(numbers.first, &sharding.rank_) ||
                         !absl::SimpleAtoi(numbers.second, &sharding.world_size_) ||
                         sharding.rank_ < 0 || sharding.rank_ >= sharding.world_size_)) {
    return InvalidArgument("--shard %s is not R/N with R from 0 to N-1; write one such as 0/2",
                           Quote(shard));
  }
  for (const std::string& split : splits) {
    const size_t equals = split.rfind('=');
    const std::string value = equals == std::string::npos ? "" : split.substr(equals + 1);
    Rule& rule = sharding.rules_.emplace_back(Rule{.glob = split.substr(0, equals)});
    if (rule.glob.empty() || (!absl::EqualsIgnoreCase(value, "none") &&
                              !absl::SimpleAtoi(value, &rule.dimension.emplace()))) {
      return InvalidArgument(
          "--split %s is not GLOB=DIM or GLOB=none; write one such as '*.o_proj.weight=1'",
          Quote(split));
    }
  }
  return sharding;
}

absl::StatusOr<Box> Sharding::BoxOf(const std::string& name, DimsView shape) {
  std::optional<int> dimension = 0;
  for (Rule& rule : rules_) {
    if (rule.glob != name && fnmatch(rule.glob.c_str(), name.c_str(), 0) != 0) continue;
    rule.used = true;
    dimension = rule.dimension;
  }
  Box box = Box::Whole(shape);
  if (!dimension || shape.empty()) return box;
  const auto count = static_cast<int>(shape.size());
  if (*dimension < -count || *dimension >= count) {
    return InvalidArgument(
        "--split cuts dimension %d of tensor %s, which is out of range for its shape %s; narrow "
        "the glob",
        *dimension, Quote(name), FormatShape(shape));
  }
  const auto d = static_cast<size_t>((*dimension + count) % count);
  const Interval share = Chunk(shape[d], world_size_, rank_);
  box.offset[d] = share.offset;
  box.extent[d] = share.extent;
  return box;
}

std::vector<std::string> Sharding::UnusedGlobs() const {
  std::vector<std::string> globs;
  for (const Rule& rule : rules_) {
    if (!rule.used) globs.push_back(rule.glob);
  }
  return globs;
}

}  // namespace rdmad::ctl
