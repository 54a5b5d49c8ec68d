#pragma once

// InfiniBand's partitions. A port has a table of keys, each of which is a partition's number and a
// bit for full membership. The same key may be in another slot on every port.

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

// The partitions that a port with that table offers its peers, best first: the one that `tuning`
// names, or else the first few of which it is a full member. Two limited members cannot talk, so a
// port could not even prove itself in any other.
absl::StatusOr<std::vector<Partition>> ChoosePartitions(std::span<const uint16_t> table,
                                                        const Tuning& tuning);

// The first of a peer's keys that is also one of ours.
absl::StatusOr<Partition> FindSharedPartition(std::span<const Partition> ours,
                                              std::span<const uint16_t> theirs);

// "0x7fff, 0x8001", without the empty slots.
std::string ListKeys(std::span<const uint16_t> keys);

std::vector<uint16_t> KeysOf(std::span<const Partition> partitions);

}  // namespace rdmad::verbs
