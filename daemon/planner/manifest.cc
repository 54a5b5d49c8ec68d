#include "daemon/planner/manifest.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/planner/scales.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {

absl::StatusOr<ManifestRef> Manifest::Build(std::vector<PartLayoutRef> by_rank) {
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

  RDMAD_RETURN_IF_ERROR(manifest->CollectAliases());
  size_t least_tensors = 0;
  for (const Group& group : manifest->groups_) {
    least_tensors = std::max(least_tensors, group.layout->shards.size());
  }
  manifest->tensors_.reserve(least_tensors);
  manifest->index_.reserve(least_tensors);
  for (uint32_t group = 0; group < manifest->groups_.size(); ++group) {
    RDMAD_RETURN_IF_ERROR(manifest->AddTensors(group));
  }
  RDMAD_RETURN_IF_ERROR(manifest->IndexAliases());
  for (uint32_t i = 0; i < manifest->tensors_.size(); ++i) {
    Tensor& tensor = manifest->tensors_[i];
    RDMAD_RETURN_IF_ERROR(tensor.spec->Blame(manifest->Cover(tensor)));
    manifest->size_bytes_ += ByteCount(tensor.spec->dtype, Box::Whole(tensor.spec->shape));
    if (std::ranges::any_of(*tensor.tiling, [](const Tile& t) { return t.sources.size() > 1; })) {
      manifest->replicated_.push_back(i);
    }
  }
  return manifest;
}

ContentId Manifest::IdOf(const std::vector<ContentId>& layouts_by_rank) {
  return ContentIdOf(absl::StrJoin(layouts_by_rank, ""));
}

size_t Manifest::CountRecords() const {
  size_t records = 0;
  for (const Group& group : groups_) records += group.layout->shards.size();
  for (const auto& [signature, tiling] : tilings_) records += tiling->size();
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

absl::Status Manifest::Cover(Tensor& tensor) {
  // A model has very many tensors but few ways of cutting them, and each way is checked once.
  const TensorSpec& spec = *tensor.spec;
  Signature signature = {DTypeBits(spec.dtype), static_cast<int64_t>(spec.shape.size())};
  signature.insert(signature.end(), spec.shape.begin(), spec.shape.end());
  for (const Entry& entry : tensor.entries) {
    signature.insert(signature.end(), {entry.layout, ShardAt(entry).per_rank ? 1 : 0});
    for (const DimensionRule& rule : ShardAt(entry).rules) {
      signature.insert(signature.end(), {rule.ranks_per_step, rule.first, rule.second});
    }
  }

  std::unique_ptr<Tiling>& tiling = tilings_[signature];
  if (tiling == nullptr) {
    std::vector<Placement> placements;
    for (uint32_t i = 0; i < tensor.entries.size(); ++i) {
      const PartLayout::Shard& shard = ShardAt(tensor.entries[i]);
      for (const int rank : groups_[tensor.entries[i].layout].ranks) {
        placements.push_back({shard.BoxFor(rank), {rank, i}, shard.per_rank});
        RDMAD_RETURN_IF_ERROR(CheckBox(spec.dtype, spec.shape, placements.back().box));
      }
    }
    RDMAD_ASSIGN_OR_RETURN(Tiling built, BuildTiling(spec.shape, std::move(placements)));
    tiling = std::make_unique<Tiling>(std::move(built));
  }
  tensor.tiling = tiling.get();
  return absl::OkStatus();
}

}  // namespace rdmad
