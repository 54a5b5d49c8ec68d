#include "client/tensors/ties.h"

#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::tensors {
namespace {

// A hash key under which tied shards are equal.
struct TieKey {
  const LocalShard* shard;

  friend bool operator==(TieKey x, TieKey y) {
    const LocalShard& a = *x.shard;
    const LocalShard& b = *y.shard;
    return a.data == b.data && a.strides == b.strides && a.cast_from == b.cast_from &&
           a.SameBoxAs(b);
  }
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, TieKey key) {
    return Hash::combine(std::move(hash), key.shard->data, key.shard->box.Elements());
  }
};

bool HasMemory(const LocalShard& shard) {
  return shard.data != nullptr && shard.box.Elements() > 0;
}

}  // namespace

Ties FindTies(absl::Span<const LocalShard> shards, const std::vector<bool>& skipped) {
  Ties ties;
  absl::flat_hash_set<TieKey> seen;
  seen.reserve(shards.size());
  for (int i = 0; std::cmp_less(i, shards.size()); ++i) {
    if (!HasMemory(shards[i]) || (!skipped.empty() && skipped[i])) continue;
    const auto [first, is_new] = seen.insert({&shards[i]});
    if (!is_new) ties[i] = static_cast<int>(first->shard - shards.data());
  }
  return ties;
}

std::string SerialiseTies(absl::Span<const LocalShard> shards) {
  const Ties ties = FindTies(shards);
  if (ties.empty()) return "";

  // Identify a name's memory by the set of its shards, each replaced by the first shard of its tie.
  absl::flat_hash_map<absl::string_view, std::set<int>> memory_by_name;
  for (const auto& [later, first] : ties) {
    for (const int i : {later, first}) memory_by_name.try_emplace(shards[i].name);
  }
  std::vector<const std::string*> names;  // In the shards' order, so that the layout is stable.
  for (int i = 0; std::cmp_less(i, shards.size()); ++i) {
    const auto memory = memory_by_name.find(shards[i].name);
    if (memory == memory_by_name.end() || !HasMemory(shards[i])) continue;
    if (memory->second.empty()) names.push_back(&shards[i].name);
    memory->second.insert(ties.contains(i) ? ties.at(i) : i);
  }

  v1::Layout layout;
  std::map<std::set<int>, const std::string*> owners;
  for (const std::string* name : names) {
    const auto [owner, is_new] = owners.try_emplace(memory_by_name[*name], name);
    if (is_new) continue;
    v1::Alias& alias = *layout.add_aliases();
    alias.set_name(*name);
    alias.set_target(*owner->second);
  }
  return layout.SerializeAsString();
}

}  // namespace rdmad::tensors
