#pragma once

// The limits that users can meet. docs/limits.md explains them.

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "common/units.h"

namespace rdmad::inline base {

inline constexpr size_t kMaxTensorNameBytes = 4096;
inline constexpr size_t kMaxShardsInLayout = 4'000'000;   // And as many aliases.
inline constexpr uint64_t kMaxLayoutBytes = 1024 * kTiB;  // Of the shards that a layout lists.
inline constexpr uint64_t kMaxBytesInTransit = 4 * kGiB;  // Of documents, on their way to a node.
inline constexpr size_t kMaxBoxesInVersion = 16'000'000;
inline constexpr size_t kMaxReplicasInVersion = 16'000'000;
inline constexpr size_t kMaxCopiesInPlan = 16'000'000;
inline constexpr int kMaxWorldSize = 16'384;
inline constexpr int kMaxGroupSize = 1024;
inline constexpr int kMaxKeep = 128;
inline constexpr int kMaxPins = 1024;  // Of one model.
inline constexpr int kMaxLivesInHistory = 64;
inline constexpr size_t kMaxIdentityBytes = 255;    // Of a job, or a user.
inline constexpr size_t kMaxPendingVersions = 16;   // Of one model, on one node.
inline constexpr size_t kMaxUnwrittenVersions = 4;  // The same, that wait for the store.
inline constexpr size_t kMaxSessions = 4096;
inline constexpr size_t kMaxOpenRequests = 1024;  // Pushes, and also stages, of one session.
inline constexpr absl::Duration kMaxMeasureTime = absl::Seconds(10);  // Of one rail.
inline constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);

}  // namespace rdmad::inline base
