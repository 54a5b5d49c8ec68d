#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "client/tensors/copies.h"
#include "client/tensors/local_shards.h"
#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::push {

// Writes one rank's shards into its segment, and takes the checksums that readers will check them
// against. From host memory to host memory, that is all one pass.
class PartWriter {
 public:
  // `shards` are all that the part will have. `has_replicas` says that it may be compared with
  // other ranks'. The segment and `threads` must outlive this.
  PartWriter(std::span<std::byte> segment, const tensors::Place& place, ThreadPool& threads,
             absl::Span<const tensors::LocalShard> shards, bool has_replicas);

  const tensors::Place& place() const { return place_; }

  // Copies the next of the shards, whole. Returns where each now lies.
  absl::StatusOr<std::vector<std::byte*>> Append(absl::Span<const tensors::LocalShard> shards,
                                                 const ProgressCallback& on_progress);

  // In place of Append: copies all of the shards, cut up for their readers. None may await FP8.
  absl::Status Arrange(absl::Span<const tensors::LocalShard> shards,
                       const v1::Arrangement& arrangement, const ProgressCallback& on_progress);

  // Once all are written, gives the request their checksums.
  absl::Status Finish(v1::EndPushRequest& request);

 private:
  // Copies that are run together.
  struct Batch {
    std::vector<CopyOp> on_host;                      // In order.
    std::map<GpuStream, std::vector<CopyOp>> on_gpu;  // Within the segment's.
    tensors::Copies others;
    uint64_t bytes = 0;
    bool is_all_on_host = true;
  };

  absl::StatusOr<std::byte*> Reserve(uint64_t size_bytes);
  void Add(CopyOp op, const tensors::Place& source, Batch& batch) const;
  void Pad(std::byte* start, uint64_t size_bytes, Batch& batch) const;
  absl::Status Run(Batch batch, bool is_whole_part, const ProgressCallback& on_progress);
  void HashWrittenBlocks();
  absl::Status HashOnGpu();
  absl::Status HashSources(absl::Span<const tensors::LocalShard> shards);

  const std::span<std::byte> segment_;
  const tensors::Place place_;
  ThreadPool& threads_;
  const size_t shard_count_;
  uint64_t end_bytes_ = 0;

  std::vector<std::span<std::byte>> blocks_;
  std::vector<uint64_t> block_checksums_;  // Of the first few.

  // Only if shards' checksums are wanted.
  std::optional<std::vector<uint64_t>> shard_checksums_;
  std::vector<std::span<const std::byte>> whole_shards_;
};

}  // namespace rdmad::push
