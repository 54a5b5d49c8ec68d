#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/parts/part.h"

namespace rdmad::parts {

// Reads a part's shards on the host, dense and row-major, however the part is laid out. It is
// fastest from the start of a shard to its end. Blocks.
class ShardBytes {
 public:
  // `part` must outlive this.
  explicit ShardBytes(const Part& part) : part_(part) {}

  // The range must lie within the shard. The result is valid until the next call.
  absl::StatusOr<std::span<const std::byte>> Read(uint32_t shard, uint64_t offset_bytes,
                                                  uint64_t size_bytes);

 private:
  // Fills `gathered_` with the box of the shard that contains that byte.
  absl::Status Seek(uint32_t shard, uint64_t offset_bytes);

  const Part& part_;
  std::vector<std::byte> result_;

  // An arranged shard is gathered one box at a time.
  std::optional<uint32_t> shard_;
  std::vector<Box> boxes_;
  size_t next_box_ = 0;
  uint64_t gathered_from_ = 0;
  std::vector<std::byte> gathered_;
};

}  // namespace rdmad::parts
