#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"
#include "common/units.h"

// The numbers that shape a transfer, at both of its ends.

namespace rdmad::engine {

// ---- What readers and sources agree on

// A lease or a stream ends when its reader has not been heard from for this long. That is safe:
// what it then reads from reused memory fails the checksums that it already has.
inline constexpr absl::Duration kLeaseLifetime = absl::Seconds(10);

// A reader that asks for more offers is answered within this time, even if there are none. It is
// far below the timeout of a call, so that a busy source is not taken for a dead one.
inline constexpr absl::Duration kOfferPatience = absl::Milliseconds(500);

// Of one stream. That many whole pieces are 512 GiB, and their offers a few MiB.
inline constexpr size_t kMaxPiecesInStream = 262'144;
inline constexpr size_t kMaxRails = 64;  // So that a set of them is one word.

// A source asks for this many descriptions of pieces at a time.
inline constexpr size_t kPiecesDescribedAtOnce = 256;

// Of one call of a verification.
inline constexpr int kMaxPiecesInDigest = 16;

// No delta is more of its piece than this. Beyond it the saving is not worth the work.
inline constexpr uint32_t kMostDeltaPercent = 50;

// ---- Reading

// Up to this, handing work to another thread or node costs more than doing it.
inline constexpr uint64_t kTinyBytes = 16 * kKiB;

// What a stream keeps in flight while it knows of no need for more: enough for every connection of
// a TCP rail to have its next piece waiting.
inline constexpr uint64_t kLeastBytesInFlight = 32 * kMiB;
inline constexpr uint64_t kLeastBytesOfRail = 4 * kMiB;

// What all of a model's streams have in flight on a node's NICs, for each NIC: 1.3 ms at 400 Gb/s.
inline constexpr uint64_t kSharedBytesOfPort = 64 * kMiB;

// A stream that readers behind this node wait for counts several times, since they end after it.
inline constexpr uint64_t kWeightOfAwaited = 4;

// Enough for 80 Gb/s at a round trip of 100 ms.
inline constexpr uint64_t kMostBytesOfRail = 1 * kGiB;
inline constexpr size_t kMostReadsOfRail = 1024;

// A reader asks for more offers once it has less than this still to start on. A large stream
// is a fast one, and asks sooner, since a busy relay takes as long to answer it as any other.
constexpr uint64_t BacklogBytes(uint64_t stream_bytes) {
  return std::max(64 * kMiB, stream_bytes / 8);
}

// A busy GPU takes a millisecond or two to answer, so it is given this much to check at once.
inline constexpr uint64_t kGpuBatchBytes = 256 * kMiB;

// If readers behind this node are waiting, what has arrived waits for more no longer than this.
inline constexpr absl::Duration kLongestCheckDelayOfRelay = absl::Milliseconds(1);

// Nor than this if it keeps the source's slots, which other readers may need.
inline constexpr absl::Duration kLongestCheckDelayWithSlots = absl::Seconds(2);

// How often a reader tells its source, and its own counters, how far it has got.
inline constexpr absl::Duration kProgressInterval = absl::Milliseconds(500);

// ---- Serving

// A relay tells a reader of new pieces no more often than the first of these. While none arrive,
// it looks ever more rarely, down to the second.
inline constexpr absl::Duration kShortestMarkInterval = absl::Milliseconds(1);
inline constexpr absl::Duration kLongestMarkInterval = absl::Milliseconds(16);

// A source that readies no piece for this long fails the stream, so that its reader can try others.
inline constexpr absl::Duration kLongestPreparation = absl::Seconds(10);

// Under --rate-limit, bytes are let through in turns of this long, or else of one piece.
inline constexpr absl::Duration kThrottleTurn = absl::Milliseconds(10);

}  // namespace rdmad::engine
