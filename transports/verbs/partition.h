#pragma once

// InfiniBand partitions. A port has a table of keys. Each key is a partition's number plus a bit
// for full membership. The same key may be in a different slot on each port.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "transports/verbs/tuning.h"

namespace rdmad::verbs {

inline constexpr uint16_t kFullMember = 0x8000;
inline constexpr size_t kMaxPartitions = 8;

struct Partition {
  uint16_t index = 0;
  uint16_t key = 0xFFFF;  // The default partition, and the only one on Ethernet.

  bool operator==(const Partition&) const = default;
};

// Returns the partitions that a port with this key table offers its peers, best first: the one that
// `tuning` names, or else the first kMaxPartitions in which it is a full member. Two limited
// members cannot talk, so in any other partition the port would fail its own self-test.
absl::StatusOr<std::vector<Partition>> ChoosePartitions(std::span<const uint16_t> table,
                                                        const Tuning& tuning);

// The first of a peer's keys that is also one of ours.
absl::StatusOr<Partition> FindSharedPartition(std::span<const Partition> ours,
                                              std::span<const uint16_t> theirs);

// Formats the keys as "0x7fff, 0x8001", without the empty slots.
std::string ListKeys(std::span<const uint16_t> keys);

std::vector<uint16_t> KeysOf(std::span<const Partition> partitions);

}  // namespace rdmad::verbs
