#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/copy.h"
#include "rdmad/client.h"

namespace rdmad::internal {

// A caller's shard, validated, with its defaults filled in.
struct LocalShard {
  std::string name;
  DType dtype = DType::kU8;  // As the version holds it.
  std::byte* data = nullptr;
  Dims global_shape;
  Box box;
  Dims strides;  // Empty if dense.
  bool per_rank = false;
  std::optional<DType> cast_from;  // What `data` holds, if not `dtype`.

  View view() const { return {data, box, strides}; }
  uint64_t size_bytes() const { return ByteCount(dtype, box); }

  // Whether a layout lists the two alike: but for their names, or with them.
  bool SameBoxAs(const LocalShard& other) const;
  bool SameEntryAs(const LocalShard& other) const { return name == other.name && SameBoxAs(other); }

  // Both are for dense memory of size_bytes().
  absl::StatusOr<CopyOp> PlanCopyTo(std::byte* dense) const;
  void MoveTo(std::byte* dense);

  // Puts "tensor 'name': " before an error.
  absl::Status Blame(const absl::Status& status) const;
};

absl::StatusOr<std::vector<LocalShard>> CheckShards(absl::Span<const Shard> shards);

// The same, for shards that will be written.
absl::StatusOr<std::vector<LocalShard>> CheckDestinations(absl::Span<const Shard> shards);

// A v1::Layout.
absl::StatusOr<std::string> SerialiseLayout(const std::vector<LocalShard>& shards,
                                            const std::map<std::string, std::string>& aliases);

// Protobuf strings must be UTF-8. `what` names the text in the error.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace rdmad::internal
