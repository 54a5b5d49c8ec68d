#include "daemon/plan/replicas.h"

#include "common/status.h"
#include "common/text.h"

namespace rdmad::plan {

std::map<int, std::vector<uint32_t>> ListReplicatedShards(const Manifest& manifest) {
  std::map<int, std::vector<uint32_t>> shards;
  for (const uint32_t index : manifest.replicated()) {
    const Manifest::Tensor& tensor = manifest.tensors()[index];
    for (const Tile& tile : *tensor.tiling) {
      if (tile.sources.size() == 1) continue;
      for (const TileSource& source : tile.sources) {
        shards[source.rank].push_back(tensor.ShardOf(source));
      }
    }
  }
  return shards;
}

absl::Status CheckReplicasAgree(const Manifest& manifest,
                                const std::map<int, std::vector<uint64_t>>& checksums) {
  std::map<int, size_t> used;
  const auto next_of = [&](int rank) { return checksums.at(rank).at(used[rank]++); };
  for (const uint32_t index : manifest.replicated()) {
    const Manifest::Tensor& tensor = manifest.tensors()[index];
    for (const Tile& tile : *tensor.tiling) {
      if (tile.sources.size() == 1) continue;
      const uint64_t expected = next_of(tile.sources[0].rank);
      for (size_t i = 1; i < tile.sources.size(); ++i) {
        if (next_of(tile.sources[i].rank) == expected) continue;
        return InvalidArgument(
            "tensor %s: ranks %d and %d both pushed box %s, with different values. If they hold "
            "different shards, give each its offset and the global shape; if the values may "
            "differ, mark the shard per_rank",
            Quote(tensor.spec->name), tile.sources[0].rank, tile.sources[i].rank,
            tile.box.ToString());
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace rdmad::plan
