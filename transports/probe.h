#pragma once

// A path counts as usable only after bytes crossed it and compared equal (LOUD). The probe spans
// many packets, because a wrong MTU or GID passes every step before that.

#include <cstdint>

#include "common/units.h"
#include "transports/transport.h"

namespace rdmad {

// The size of the test transfer that proves a rail: several packets, yet quick on any link.
inline constexpr uint64_t kProbeBytes = 32 * kKiB;

// The size of each read in MeasureSpeed: large enough that the cost of a request does not show.
inline constexpr uint64_t kSpeedProbeBytes = 2 * kMiB;

// Makes the pattern that readers fetch as a test. Each daemon has its own `signature`, so that a
// reader notices if it reaches the wrong daemon, even when addresses and keys happen to be equal.
absl::StatusOr<Slice> NewProbePattern(uint64_t size_bytes, uint64_t signature = 0);

// Starts to read a holder's pattern through `channel`, a connected channel of `port`. Blocks until
// the read has started, and `done` gets the verdict. The caller keeps the channel alive until then.
void Probe(Port& port, Channel& channel, const RemoteSlice& pattern, ReadDone done,
           uint64_t signature = 0);

// Reads into a registered `target`, and aborts `channel` if no answer comes within `patience`. The
// wait is extended by Port::TimeUnattended, by at most kDefaultStallTimeout. Blocks.
absl::Status ReadOrGiveUp(const Port& port, Channel& channel, const RemoteSlice& source,
                          Slice target, absl::Duration patience);

// Reads a pattern of kSpeedProbeBytes repeatedly for about `duration`, checks what arrived, and
// returns the speed in bytes per second. Blocks.
absl::StatusOr<double> MeasureSpeed(Port& port, Channel& channel, const RemoteSlice& pattern,
                                    absl::Duration duration, uint64_t signature);

}  // namespace rdmad
