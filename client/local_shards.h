#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/copy.h"
#include "rdmad/client.h"

namespace rdmad::internal {

// A caller's shard, validated, with its defaults filled in.
struct LocalShard {
  std::string name;
  DType dtype = DType::kU8;
  std::byte* data = nullptr;
  Dims global_shape;
  Box box;
  Dims strides;  // Empty if dense.
  bool per_rank = false;

  View view() const { return {data, box, strides}; }
  uint64_t size_bytes() const { return ByteCount(dtype, box); }

  // Puts "tensor 'name': " before an error.
  absl::Status Blame(const absl::Status& status) const;
};

absl::StatusOr<std::vector<LocalShard>> CheckShards(absl::Span<const Shard> shards);

// A v1::Layout.
absl::StatusOr<std::string> SerialiseLayout(const std::vector<LocalShard>& shards,
                                            const std::map<std::string, std::string>& aliases);

// Protobuf strings must be UTF-8. `what` names the text in the error.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace rdmad::internal
