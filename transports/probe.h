#pragma once

// A path counts as usable only after bytes crossed it and compared equal (LOUD). The probe spans
// many packets, because a wrong MTU or GID passes every step before that.

#include <cstdint>

#include "common/units.h"
#include "transports/transport.h"

namespace rdmad {

inline constexpr uint64_t kProbeBytes = 32 * kKiB;
inline constexpr uint64_t kSpeedProbeBytes = 2 * kMiB;

// Makes the pattern that readers probe for. Each daemon has its own `signature`, so that a reader
// which reaches the wrong daemon can tell, even if addresses and keys happen to be equal.
absl::StatusOr<Slice> NewProbePattern(uint64_t size_bytes, uint64_t signature = 0);

// Starts to read a holder's pattern through a connected `channel`, which came from `port`. Blocks
// until then; `done` gets the verdict. The caller keeps the channel alive meanwhile.
void Probe(Port& port, Channel& channel, const RemoteSlice& pattern, ReadDone done,
           uint64_t signature = 0);

// Reads into a registered `target`, and aborts `channel` after `patience` of silence. Time that
// `port` goes unattended is not silence, up to the stall timeout. Blocks.
absl::Status ReadOrGiveUp(const Port& port, Channel& channel, const RemoteSlice& source,
                          Slice target, absl::Duration patience);

// Reads a pattern of kSpeedProbeBytes over and over for about `duration`, checks what arrived,
// and returns the bytes a second. Blocks.
absl::StatusOr<double> MeasureSpeed(Port& port, Channel& channel, const RemoteSlice& pattern,
                                    absl::Duration duration, uint64_t signature);

}  // namespace rdmad
