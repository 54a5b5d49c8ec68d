#pragma once

#include <cstddef>
#include <span>

#include "absl/functional/function_ref.h"
#include "daemon/archive/folder.h"
#include "daemon/plan/manifest.h"

namespace rdmad::archive {

// Gives a range of a snapshot's shard, which stays valid until the next call.
using ReadSnapshot = absl::FunctionRef<absl::StatusOr<std::span<const std::byte>>(
    uint32_t shard, uint64_t offset_bytes, uint64_t size_bytes)>;

// Writes one rank's snapshot into `folder` as sharded safetensors, in the format of PyTorch's
// distributed checkpoints (DCP). On success the part is durable. On failure no file is left.
// Blocks.
absl::Status WritePart(const disk::Path& folder, const plan::Manifest& manifest,
                       const plan::PartIndex& index, uint64_t part_id, ReadSnapshot read);

}  // namespace rdmad::archive
