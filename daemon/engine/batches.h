#pragma once

// What readers and holders agree on about batches of pieces, and the leases that cover them.

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "common/units.h"

namespace rdmad::engine {

inline constexpr size_t kPiecesPerBatch = 4;

// Up to this, handing work to another thread or node costs more than doing it.
inline constexpr uint64_t kTinyBytes = 16 * kKiB;

// A fetch has this many in flight, or more if it needs them to give each rail its least.
inline constexpr size_t kBatchesInFlight = 8;
inline constexpr size_t kLeastBatchesOfRail = 3;
inline constexpr size_t kMostBatchesInFlight = 96;

// No delta is more of its piece than this. Beyond it the saving is not worth the work.
inline constexpr uint32_t kMostDeltaPercent = 50;

// Of one request for digests. With more, the call could outlast its timeout.
inline constexpr int kMaxPiecesInDigest = 16;

// A reader's lease ends when it has not been heard from for this long. That is safe: what it then
// reads from reused memory fails the checksums that it already has.
inline constexpr absl::Duration kLeaseLifetime = absl::Seconds(10);

// How long a relay waits for a batch's pieces to arrive before it has the reader ask again.
inline constexpr absl::Duration kRelayPatience = absl::Milliseconds(500);

}  // namespace rdmad::engine
