#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/plan/part_layout.h"
#include "daemon/plan/tiling.h"

namespace rdmad::plan {

// The tensors of a version, and which rank holds which box. A manifest depends only on the ranks'
// layouts, so one manifest serves every step of a training run.
class Manifest {
 public:
  // One shard of one distinct layout. It stands for that shard on every rank with that layout.
  struct Entry {
    uint32_t layout;
    uint32_t shard;
  };

  struct Tensor {
    const TensorSpec* spec;
    absl::InlinedVector<Entry, 1> entries;
    const Tiling* tiling = nullptr;  // Shared by all tensors that are cut alike.

    uint32_t ShardOf(const TileSource& source) const { return entries[source.entry].shard; }
  };

  // Checks that the ranks agree on every tensor, and cover each exactly.
  static absl::StatusOr<std::shared_ptr<const Manifest>> Build(std::vector<PartLayoutRef> by_rank,
                                                               const Workspace& workspace = {});

  static ContentId IdOf(const std::vector<ContentId>& layouts_by_rank);

  const ContentId& id() const { return id_; }
  int world_size() const { return static_cast<int>(by_rank_.size()); }
  const PartLayoutRef& layout(int rank) const { return by_rank_[static_cast<size_t>(rank)]; }
  const std::vector<Tensor>& tensors() const { return tensors_; }
  const Aliases& aliases() const { return aliases_; }
  uint64_t size_bytes() const { return size_bytes_; }

  // Indexes into tensors() of the tensors that have replicas.
  const std::vector<uint32_t>& replicated() const { return replicated_; }

  // How many shards the replicated tensors have, on all ranks together.
  uint64_t replicas() const { return replicas_; }

  // How many shard records and tiles this holds, as a measure of its memory.
  size_t CountRecords() const;

  // An index into tensors(), by name or by alias.
  std::optional<uint32_t> Find(absl::string_view name) const;

  // A v1::Contents.
  DocumentRef ListContents() const;

 private:
  struct Group {
    const PartLayout* layout;
    std::vector<int> ranks;
  };

  // One way of cutting a tensor. A model has very many tensors but few cuttings, and each cutting
  // is checked once.
  struct Cutting {
    const Tensor* example;
    Tiling* tiling;
  };

  absl::Status IndexTensors();
  absl::Status CollectAliases();
  absl::Status AddTensors(uint32_t group);
  absl::Status IndexAliases();
  std::vector<Cutting> AssignTilings();
  absl::StatusOr<uint64_t> MeasureTilings(const std::vector<Cutting>& cuttings) const;
  size_t CountPlacements(const Tensor& tensor) const;
  absl::StatusOr<Tiling> Cover(const Tensor& tensor, SearchBudget& budget) const;
  void FindReplicas();
  const PartLayout::Shard& ShardAt(const Entry& entry) const;

  ContentId id_;
  std::vector<PartLayoutRef> by_rank_;
  std::vector<Group> groups_;
  std::vector<Tensor> tensors_;
  absl::flat_hash_map<absl::string_view, uint32_t> index_;
  std::deque<Tiling> tilings_;  // Its elements never move.
  std::vector<uint32_t> replicated_;
  uint64_t replicas_ = 0;
  Aliases aliases_;
  uint64_t size_bytes_ = 0;
};

using ManifestRef = std::shared_ptr<const Manifest>;

}  // namespace rdmad::plan
