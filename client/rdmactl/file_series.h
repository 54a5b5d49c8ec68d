#pragma once

// Uses the names of a folder's safetensors files to tell which belong together, and which are
// missing.

#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace rdmad::ctl {

inline constexpr absl::string_view kSafetensorsSuffix = ".safetensors";

// Identifies the files that one save wrote, as far as their names show.
struct Series {
  std::string stem;
  int total = 0;         // Zero for an unnumbered file, and for DCP, where it differs by rank.
  bool by_rank = false;  // The files are a sharded DCP checkpoint.

  bool operator==(const Series&) const = default;
};

// "STEM", "STEM-NUMBER-of-TOTAL" or "shard-RANK-STEM-NUMBER-of-TOTAL", with the suffix.
struct FileName {
  static FileName Parse(absl::string_view name);

  Series series() const { return {stem, rank ? 0 : total, rank.has_value()}; }

  std::string stem;
  int number = 0;
  int total = 0;
  std::optional<int> rank;  // Counted from 1.
};

// Fails if the files' numbers show that one is missing. `idle_ranks` are known to have written no
// file.
absl::Status CheckNumbering(const std::set<std::string>& files, const std::set<int>& idle_ranks);

}  // namespace rdmad::ctl
