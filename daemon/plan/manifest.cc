#include "daemon/plan/manifest.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/plan/scales.h"
#include "daemon/plan/tile_index.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::plan {
namespace {

// Upper bounds on memory: for a shard or an alias in the index of tensors, and for a box while its
// tiling is being built.
constexpr uint64_t kBytesPerIndexEntry = 256;
constexpr uint64_t kBytesPerBox = 256;
constexpr uint64_t kBytesPerBoxDimension = 40;

}  // namespace

absl::StatusOr<ManifestRef> Manifest::Build(std::vector<PartLayoutRef> by_rank,
                                            const Workspace& workspace) {
  auto manifest = std::make_shared<Manifest>();
  manifest->by_rank_ = std::move(by_rank);

  std::vector<ContentId> ids;
  absl::flat_hash_map<ContentId, size_t> group_of;
  for (int rank = 0; rank < manifest->world_size(); ++rank) {
    const PartLayout& layout = *manifest->layout(rank);
    ids.push_back(layout.document->id);
    const auto [group, is_new] = group_of.try_emplace(ids.back(), manifest->groups_.size());
    if (is_new) manifest->groups_.push_back({.layout = &layout});
    manifest->groups_[group->second].ranks.push_back(rank);
  }
  manifest->id_ = IdOf(ids);

  constexpr absl::string_view kJob = "the version's manifest";
  uint64_t index_bytes = 0;
  for (const auto& [layout, ranks] : manifest->groups_) {
    index_bytes += kBytesPerIndexEntry * (layout->shards.size() + layout->aliases.size());
  }
  RDMAD_ASSIGN_OR_RETURN(Workspace::Reservation room, workspace.Reserve(index_bytes, kJob));
  RDMAD_RETURN_IF_ERROR(manifest->IndexTensors());
  const std::vector<Cutting> cuttings = manifest->AssignTilings();

  RDMAD_ASSIGN_OR_RETURN(const uint64_t tiling_bytes, manifest->MeasureTilings(cuttings));
  room.reset();
  RDMAD_ASSIGN_OR_RETURN(room, workspace.Reserve(index_bytes + tiling_bytes, kJob));
  SearchBudget budget;
  for (const auto& [example, tiling] : cuttings) {
    absl::StatusOr<Tiling> built = manifest->Cover(*example, budget);
    if (!built.ok()) return example->spec->Blame(built.status());
    *tiling = *std::move(built);
  }
  manifest->FindReplicas();
  return manifest;
}

ContentId Manifest::IdOf(const std::vector<ContentId>& layouts_by_rank) {
  return ContentIdOf(absl::StrJoin(layouts_by_rank, ""));
}

size_t Manifest::CountRecords() const {
  size_t records = 0;
  for (const Group& group : groups_) records += group.layout->shards.size();
  for (const Tiling& tiling : tilings_) records += tiling.size();
  return records;
}

std::optional<uint32_t> Manifest::Find(absl::string_view name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? std::nullopt : std::optional(found->second);
}

DocumentRef Manifest::ListContents() const {
  v1::Contents contents;
  for (const Tensor& tensor : tensors_) {
    v1::Tensor& entry = *contents.add_tensors();
    entry.set_name(tensor.spec->name);
    entry.set_dtype(std::string(DTypeName(tensor.spec->dtype)));
    entry.mutable_shape()->Add(tensor.spec->shape.begin(), tensor.spec->shape.end());
  }
  for (const auto& [name, target] : aliases_) {
    v1::Alias& alias = *contents.add_aliases();
    alias.set_name(name);
    alias.set_target(target);
  }
  return std::make_shared<Document>(contents.SerializeAsString());
}

absl::Status Manifest::IndexTensors() {
  RDMAD_RETURN_IF_ERROR(CollectAliases());
  size_t least_tensors = 0;
  for (const Group& group : groups_) {
    least_tensors = std::max(least_tensors, group.layout->shards.size());
  }
  tensors_.reserve(least_tensors);
  index_.reserve(least_tensors);
  for (uint32_t group = 0; group < groups_.size(); ++group)
    RDMAD_RETURN_IF_ERROR(AddTensors(group));
  for (const Tensor& tensor : tensors_) {
    size_bytes_ += ByteCount(tensor.spec->dtype, Box::Whole(tensor.spec->shape));
  }
  return IndexAliases();
}

absl::Status Manifest::AddTensors(uint32_t group) {
  const std::vector<PartLayout::Shard>& shards = groups_[group].layout->shards;
  for (uint32_t shard = 0; shard < shards.size(); ++shard) {
    const TensorSpec& spec = shards[shard].tensor;
    // A rank that holds none of a tensor cannot tell that it is tied to another.
    const auto holds_none = [&](int rank) { return shards[shard].BoxFor(rank).Elements() == 0; };
    if (aliases_.contains(spec.name) && std::ranges::all_of(groups_[group].ranks, holds_none))
      continue;
    const auto [slot, is_new] = index_.try_emplace(spec.name, tensors_.size());
    if (is_new) tensors_.push_back({.spec = &spec});
    Tensor& tensor = tensors_[slot->second];
    if (!tensor.spec->SameTypeAs(spec)) {
      return InvalidArgument(
          "tensor %s is %s on rank %d but %s on rank %d; every shard must give the same dtype "
          "and global shape",
          Quote(spec.name), tensor.spec->DescribeType(), groups_[tensor.entries[0].layout].ranks[0],
          spec.DescribeType(), groups_[group].ranks[0]);
    }
    tensor.entries.push_back({group, shard});
  }
  return absl::OkStatus();
}

absl::Status Manifest::CollectAliases() {
  for (const Group& group : groups_) {
    for (const auto& [name, target] : group.layout->aliases) {
      RDMAD_RETURN_IF_ERROR(AddAlias(aliases_, name, target));
    }
  }
  return absl::OkStatus();
}

absl::Status Manifest::IndexAliases() {
  for (const auto& [name, target] : aliases_) {
    const std::optional<uint32_t> tensor = Find(target);
    if (!tensor || tensors_[*tensor].spec->name != target) {
      return InvalidArgument("alias %s stands for %s, which no rank pushed; name a pushed tensor",
                             Quote(name), Quote(target));
    }
    if (!index_.try_emplace(name, *tensor).second) {
      return InvalidArgument("%s is both a tensor and an alias of %s; push it as one or the other",
                             Quote(name), Quote(target));
    }
  }
  for (const auto& [name, target] : ListImpliedAliases(*this)) {
    const uint32_t scales = *Find(target);
    index_.emplace(aliases_.emplace(name, target).first->first, scales);
  }
  return absl::OkStatus();
}

const PartLayout::Shard& Manifest::ShardAt(const Entry& entry) const {
  return groups_[entry.layout].layout->shards[entry.shard];
}

// Gives tensors that are cut alike one shared tiling, which the caller has yet to fill in.
std::vector<Manifest::Cutting> Manifest::AssignTilings() {
  using Signature = absl::InlinedVector<int64_t, 16>;  // All that a tiling depends on.
  absl::flat_hash_map<Signature, const Tiling*> known;
  std::vector<Cutting> cuttings;
  for (Tensor& tensor : tensors_) {
    const TensorSpec& spec = *tensor.spec;
    Signature signature = {DTypeBits(spec.dtype), static_cast<int64_t>(spec.shape.size())};
    signature.insert(signature.end(), spec.shape.begin(), spec.shape.end());
    for (const Entry& entry : tensor.entries) {
      signature.insert(signature.end(), {entry.layout, ShardAt(entry).per_rank ? 1 : 0});
      for (const DimensionRule& rule : ShardAt(entry).rules) {
        signature.insert(signature.end(), {rule.ranks_per_step, rule.first, rule.second});
      }
    }
    const Tiling*& tiling = known[std::move(signature)];
    if (tiling == nullptr) {
      cuttings.push_back({&tensor, &tilings_.emplace_back()});
      tiling = cuttings.back().tiling;
    }
    tensor.tiling = tiling;
  }
  return cuttings;
}

// Returns an upper bound on the tilings' memory. One rule makes a box for each rank that has it.
absl::StatusOr<uint64_t> Manifest::MeasureTilings(const std::vector<Cutting>& cuttings) const {
  uint64_t boxes = 0;
  uint64_t bytes = 0;
  for (const auto& [example, tiling] : cuttings) {
    const size_t count = CountPlacements(*example);
    boxes += count;
    bytes += count * (kBytesPerBox + (kBytesPerBoxDimension * example->spec->shape.size()));
  }
  if (boxes <= kMaxBoxesInVersion) return bytes;
  return InvalidArgument(
      "its ranks cut its tensors into %d boxes, where tensors that are cut alike count once, and a "
      "version may have at most %d; split the model",
      boxes, kMaxBoxesInVersion);
}

size_t Manifest::CountPlacements(const Tensor& tensor) const {
  size_t count = 0;
  for (const Entry& entry : tensor.entries) count += groups_[entry.layout].ranks.size();
  return count;
}

absl::StatusOr<Tiling> Manifest::Cover(const Tensor& tensor, SearchBudget& budget) const {
  const TensorSpec& spec = *tensor.spec;
  std::vector<Placement> placements;
  placements.reserve(CountPlacements(tensor));
  for (uint32_t i = 0; i < tensor.entries.size(); ++i) {
    const PartLayout::Shard& shard = ShardAt(tensor.entries[i]);
    for (const int rank : groups_[tensor.entries[i].layout].ranks) {
      placements.push_back({shard.BoxFor(rank), {rank, i}, shard.per_rank});
      RDMAD_RETURN_IF_ERROR(CheckBox(spec.dtype, spec.shape, placements.back().box));
    }
  }
  return BuildTiling(spec.shape, std::move(placements), budget);
}

void Manifest::FindReplicas() {
  absl::flat_hash_map<const Tiling*, size_t> shards_of_replicated;
  for (const Tiling& tiling : tilings_) {
    size_t shards = 0;
    for (const Tile& tile : tiling) shards += tile.sources.size();
    if (shards > tiling.size()) shards_of_replicated[&tiling] = shards;
  }
  for (uint32_t i = 0; i < tensors_.size(); ++i) {
    const auto shards = shards_of_replicated.find(tensors_[i].tiling);
    if (shards == shards_of_replicated.end()) continue;
    replicated_.push_back(i);
    replicas_ += shards->second;
  }
}

}  // namespace rdmad::plan
