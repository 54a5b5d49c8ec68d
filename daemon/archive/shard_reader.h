#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "daemon/archive/folder.h"
#include "kernels/box.h"

namespace rdmad::archive {

// One shard in a file, dense and row-major.
struct StoredShard {
  const disk::File* file = nullptr;
  uint64_t offset_bytes = 0;
  DType dtype = DType::kU8;
  Box box;
  std::span<const uint64_t> checksums;  // One for each block.
};

// Copies `wanted`, a box within the shard, to `target`, dense and row-major. It reads only the
// blocks that hold some of it, and checks each (CHECKED). Blocks.
absl::Status ReadBox(const StoredShard& shard, const Box& wanted, std::byte* target);

}  // namespace rdmad::archive
