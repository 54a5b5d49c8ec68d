#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/types/span.h"
#include "common/thread_pool.h"
#include "kernels/copy.h"

// Writes that return the checksum of what they wrote, for no second pass over memory. Each byte is
// read once, so the checksum is of the very bytes that were written, even if their source is
// changing.

namespace rdmad {

// Runs `ops`, and returns the checksum of each of `blocks`. Both are in the order of their
// addresses. The ops' targets must be dense, and all within the blocks, which are zero elsewhere.
// Each block starts on a multiple of 16.
std::vector<uint64_t> CopyAndChecksum(absl::Span<const CopyOp> ops,
                                      absl::Span<const std::span<std::byte>> blocks,
                                      ThreadPool& pool);

// Makes `target` what `base` is with `delta` applied. Neither may overlap it. Returns nothing if
// that is not a delta for this size.
std::optional<uint64_t> RebuildAndChecksum(std::span<const std::byte> base,
                                           std::span<const std::byte> delta,
                                           std::span<std::byte> target);

}  // namespace rdmad
