#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/types/span.h"
#include "common/thread_pool.h"
#include "kernels/copy.h"

// Writes that return the checksum of what they wrote, without a second pass over memory. Each
// source byte is read once, so the checksum matches the bytes written even if the source is
// changing.

namespace rdmad {

// Runs `ops`, and returns the checksum of each of `blocks`. Both lists must be in address order.
// The ops' targets must be dense and within the blocks. The rest of each block is filled with
// zeros. Each block must start on a multiple of 16.
std::vector<uint64_t> CopyAndChecksum(absl::Span<const CopyOp> ops,
                                      absl::Span<const std::span<std::byte>> blocks,
                                      ThreadPool& pool);

// Writes `base` with `delta` applied to `target`, which neither may overlap, and returns the
// checksum. Returns nullopt if the delta is malformed or for another size.
std::optional<uint64_t> RebuildAndChecksum(std::span<const std::byte> base,
                                           std::span<const std::byte> delta,
                                           std::span<std::byte> target);

}  // namespace rdmad
