#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/plan/document.h"
#include "daemon/plan/workspace.h"
#include "kernels/box.h"

namespace rdmad::plan {

struct TensorSpec {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;

  // Validates all three.
  static absl::StatusOr<TensorSpec> Parse(const std::string& name, const std::string& dtype,
                                          Dims shape);

  std::string DescribeType() const;  // "BF16 [4, 8]"
  bool SameTypeAs(const TensorSpec& other) const {
    return dtype == other.dtype && shape == other.shape;
  }

  // Puts "tensor 'name': " before an error.
  absl::Status Blame(const absl::Status& status) const;
};

// Maps each alias to the name of its tensor.
using Aliases = std::map<std::string, std::string>;

absl::Status AddAlias(Aliases& aliases, const std::string& name, const std::string& target);

// Refuses a layout that is beyond the limits. `entries` counts its shards, or its aliases.
absl::Status CheckLayoutSize(size_t entries, uint64_t bytes);

absl::Status MalformedLayout();

// The shards that one client pushes or wants, validated.
struct Layout {
  struct Shard {
    TensorSpec tensor;
    Box box;
    bool per_rank = false;
  };

  // `document` holds a v1::Layout.
  static absl::StatusOr<std::shared_ptr<const Layout>> Parse(const Document& document,
                                                             const Workspace& workspace = {});

  ContentId id;
  std::vector<Shard> shards;
  Aliases aliases;
  bool everything = false;
  bool skip_missing = false;
  bool only_compared = false;  // Nothing will be installed from it.
  uint64_t memory_bytes = 0;   // An upper bound on the memory that this takes.
};

using LayoutRef = std::shared_ptr<const Layout>;

}  // namespace rdmad::plan
