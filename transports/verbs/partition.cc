#include "transports/verbs/partition.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::verbs {
namespace {

bool IsEmptySlot(uint16_t key) { return (key | kFullMember) == kFullMember; }

bool Allows(const Tuning& tuning, const Partition& partition) {
  if (tuning.pkey.value) return (*tuning.pkey.value | kFullMember) == partition.key;
  return tuning.pkey_index.value.value_or(partition.index) == partition.index;
}

std::string DescribeWanted(const Tuning& tuning) {
  if (tuning.pkey.value) {
    return absl::StrFormat("partition %#06x (%s)", *tuning.pkey.value, tuning.pkey.origin);
  }
  if (!tuning.pkey_index.value) return "any partition";
  return absl::StrFormat("a partition at index %d (%s)", *tuning.pkey_index.value,
                         tuning.pkey_index.origin);
}

}  // namespace

absl::StatusOr<std::vector<Partition>> ChoosePartitions(std::span<const uint16_t> table,
                                                        const Tuning& tuning) {
  std::vector<Partition> chosen;
  for (size_t index = 0; index < table.size() && chosen.size() < kMaxPartitions; ++index) {
    const Partition partition = {static_cast<uint16_t>(index), table[index]};
    if (partition.key > kFullMember && Allows(tuning, partition)) chosen.push_back(partition);
  }
  if (!chosen.empty()) return chosen;
  return Diagnose(Problem::kPartitionMissing,
                  Unavailable("it is not a full member of %s; its table has %s",
                              DescribeWanted(tuning), ListKeys(table)));
}

absl::StatusOr<Partition> FindSharedPartition(std::span<const Partition> ours,
                                              std::span<const uint16_t> theirs) {
  for (const uint16_t key : theirs) {
    const auto found = std::ranges::find(ours, key, &Partition::key);
    if (found != ours.end()) return *found;
  }
  return Diagnose(Problem::kPartitionMismatch,
                  Unavailable("the ports share no partition: this one uses %s, and the other %s",
                              ListKeys(KeysOf(ours)), ListKeys(theirs)));
}

std::string ListKeys(std::span<const uint16_t> keys) {
  std::vector<std::string> spelled;
  for (const uint16_t key : keys) {
    if (!IsEmptySlot(key)) spelled.push_back(absl::StrFormat("%#06x", key));
  }
  return spelled.empty() ? "no key" : ListSome(spelled, kMaxPartitions);
}

std::vector<uint16_t> KeysOf(std::span<const Partition> partitions) {
  std::vector<uint16_t> keys(partitions.size());
  std::ranges::transform(partitions, keys.begin(), &Partition::key);
  return keys;
}

}  // namespace rdmad::verbs
