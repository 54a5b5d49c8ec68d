#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "common/units.h"

// The numbers that shape a transfer, at both of its ends.

namespace rdmad::engine {

// ---- What readers and sources agree on

// A lease or a stream ends when its reader has been silent for this long. That is safe: if the
// reader later reads reused memory, the bytes fail the checksums that it already has.
inline constexpr absl::Duration kLeaseLifetime = absl::Seconds(10);

// A reader that asks for more offers is answered within this time, even if there are none. It is
// far below the timeout of a call, so that a busy source is not taken for a dead one.
inline constexpr absl::Duration kOfferPatience = absl::Milliseconds(500);

// That many full pieces are 512 GiB, and their offers are a few MiB.
inline constexpr size_t kMaxPiecesInStream = 262'144;
inline constexpr size_t kMaxRails = 64;  // So that a RailSet fits in one word.

// A source asks for this many descriptions of pieces at a time.
inline constexpr size_t kPiecesDescribedAtOnce = 256;

// The most pieces in one Digest call of a verification.
inline constexpr int kMaxPiecesInDigest = 16;

// The largest delta, as a percentage of its piece. Beyond this the saving is not worth the work.
inline constexpr uint32_t kMostDeltaPercent = 50;

// ---- Reading

// Up to this size, handing work to another thread or node costs more than doing it.
inline constexpr uint64_t kTinyBytes = 16 * kKiB;

// The least that a stream allows in flight, over all its rails: enough for every connection of a
// TCP rail to have its next piece waiting.
inline constexpr uint64_t kLeastBytesInFlight = 32 * kMiB;
inline constexpr uint64_t kLeastBytesOfRail = 4 * kMiB;

// What all of a model's streams together have in flight, for each NIC: 1.3 ms at 400 Gb/s.
inline constexpr uint64_t kSharedBytesOfPort = 64 * kMiB;

// Multiplies the weight of a stream that downstream readers are waiting for, since they can finish
// only after it does.
inline constexpr uint64_t kWeightOfAwaited = 4;

// Enough for 80 Gb/s at a round trip of 100 ms.
inline constexpr uint64_t kMostBytesOfRail = 1 * kGiB;
inline constexpr size_t kMostReadsOfRail = 1024;

// A reader asks for more offers once less than this is queued. A large stream runs faster, but a
// busy relay takes just as long to answer it, so it must ask earlier.
constexpr uint64_t BacklogBytes(uint64_t stream_bytes) {
  return std::max(64 * kMiB, stream_bytes / 8);
}

// A busy GPU takes a millisecond or two to answer, so it is given this much to check at once.
inline constexpr uint64_t kGpuBatchBytes = 256 * kMiB;

// The longest that a GPU batch waits to fill while downstream readers are waiting for it.
inline constexpr absl::Duration kLongestCheckDelayOfRelay = absl::Milliseconds(1);

// The longest that a GPU batch waits to fill while it holds the source's slots, which other readers
// may need.
inline constexpr absl::Duration kLongestCheckDelayWithSlots = absl::Seconds(2);

// How often a reader tells its source, and its own counters, how far it has got.
inline constexpr absl::Duration kProgressInterval = absl::Milliseconds(500);

// ---- Serving

// A relay polls its table for new pieces at most this often.
inline constexpr absl::Duration kShortestMarkInterval = absl::Milliseconds(1);
// While no piece arrives, the polling interval grows to this.
inline constexpr absl::Duration kLongestMarkInterval = absl::Milliseconds(16);

// A source that readies no piece for this long fails the stream, so that its reader can try others.
inline constexpr absl::Duration kLongestPreparation = absl::Seconds(10);

// Under --rate-limit, each turn lets through this much time's worth of bytes, or at least one
// piece.
inline constexpr absl::Duration kThrottleTurn = absl::Milliseconds(10);

}  // namespace rdmad::engine
