#include "daemon/plan/family.h"

#include <algorithm>
#include <utility>

namespace rdmad::plan {
namespace {

void SeparateEchoes(Family& family) {
  std::vector<Family::Member> all = std::exchange(family.members, {});
  if (!std::ranges::is_sorted(all, {}, &Family::Member::tensor)) {
    std::ranges::stable_sort(all, {}, &Family::Member::tensor);
  }
  family.members.reserve(all.size());
  for (const Family::Member& member : all) {
    if (family.members.empty() || family.members.back().tensor != member.tensor) {
      family.members.push_back(member);
    } else {
      family.echoes.push_back({static_cast<uint32_t>(family.members.size() - 1), member.want});
    }
  }
}

}  // namespace

ShardList Family::ListShards(const Manifest& manifest, const TileSource& source) const {
  auto shards = std::make_shared<std::vector<uint32_t>>();
  shards->reserve(members.size());
  for (const Member& member : members) {
    shards->push_back(manifest.tensors()[member.tensor].ShardOf(source));
  }
  return shards;
}

std::vector<Family> FindFamilies(const Manifest& manifest, const Layout& wants,
                                 const Matches& tensors) {
  std::vector<Family> families;
  absl::flat_hash_map<std::pair<const Tiling*, Box>, size_t> index;
  for (uint32_t want = 0; want < tensors.size(); ++want) {
    if (!tensors[want]) continue;
    const Layout::Shard& shard = wants.shards[want];
    const Tiling* tiling = manifest.tensors()[*tensors[want]].tiling;
    const auto [entry, is_new] = index.try_emplace({tiling, shard.box}, families.size());
    if (is_new) families.push_back({shard.tensor.dtype, &shard.box});
    families[entry->second].members.push_back({*tensors[want], want});
  }
  for (Family& family : families) SeparateEchoes(family);
  return families;
}

}  // namespace rdmad::plan
