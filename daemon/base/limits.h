#pragma once

// The limits that users can meet. docs/limits.md explains them.

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "common/units.h"

namespace rdmad::inline base {

inline constexpr size_t kMaxTensorNameBytes = 4096;
inline constexpr size_t kMaxShardsInLayout = 4'000'000;   // Also the limit on aliases.
inline constexpr uint64_t kMaxLayoutBytes = 1024 * kTiB;  // The total size of a layout's shards.
inline constexpr uint64_t kMaxBytesInTransit = 4 * kGiB;  // Documents on their way to one node.
inline constexpr size_t kMaxBoxesInVersion = 16'000'000;
inline constexpr size_t kMaxReplicasInVersion = 16'000'000;
inline constexpr size_t kMaxCopiesInPlan = 16'000'000;
inline constexpr int kMaxWorldSize = 16'384;
inline constexpr int kMaxGroupSize = 1024;
inline constexpr int kMaxKeep = 128;
inline constexpr int kMaxPins = 1024;  // Per model.
inline constexpr int kMaxLivesInHistory = 64;
inline constexpr size_t kMaxIdentityBytes = 255;    // A job's or a user's name.
inline constexpr size_t kMaxPendingVersions = 16;   // Per model, on one node.
inline constexpr size_t kMaxUnwrittenVersions = 4;  // Waiting for the store, per model and node.
inline constexpr size_t kMaxSessions = 4096;
// Per session: this many pushes, and this many stages.
inline constexpr size_t kMaxOpenRequests = 1024;
inline constexpr absl::Duration kMaxMeasureTime = absl::Seconds(10);  // Per rail.
inline constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);

}  // namespace rdmad::inline base
