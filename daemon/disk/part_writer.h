#pragma once

#include <cstddef>

#include "daemon/disk/folder.h"
#include "daemon/planner/manifest.h"

namespace rdmad::disk {

// Writes one rank's snapshot, which lies at `data`, into `folder` as DCP's sharded safetensors.
// When it succeeds the part is durable. When it fails it leaves no file behind. Blocks.
absl::Status WritePart(const Path& folder, const Manifest& manifest, const PartIndex& index,
                       uint64_t part_id, const std::byte* data);

}  // namespace rdmad::disk
