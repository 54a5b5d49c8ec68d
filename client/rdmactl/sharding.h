#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/box.h"

namespace rdmad::ctl {

// One rank's share of every tensor, as --shard and --split describe it.
class Sharding {
 public:
  // `shard` is "R/N", or empty for everything. Each of `splits` is "GLOB=DIM" or "GLOB=none".
  static absl::StatusOr<Sharding> Parse(const std::string& shard,
                                        const std::vector<std::string>& splits);

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  // Returns this rank's box. The last rule that matches the name wins, and by default dimension 0
  // is cut. Scalars are never cut.
  absl::StatusOr<Box> BoxOf(const std::string& name, DimsView shape);

  // The globs that have matched no name so far, which are probably mistyped.
  std::vector<std::string> UnusedGlobs() const;

 private:
  struct Rule {
    std::string glob;
    std::optional<int> dimension;  // Negative counts from the end, as in torch.
    bool used = false;
  };

  int rank_ = 0;
  int world_size_ = 1;
  std::vector<Rule> rules_;
};

}  // namespace rdmad::ctl
