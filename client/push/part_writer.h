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

// Writes one rank's shards into its segments, and computes the checksums that readers will check.
// When source and target are both in host memory, or on one GPU, the copy and the hash are one
// pass.
class PartWriter {
 public:
  struct Location {
    std::byte* data = nullptr;
    tensors::Place place;
  };

  // The part's first `gpu_bytes` go to `on_gpu`, and the rest to the same offsets of `on_host`.
  struct Target {
    uint64_t size_bytes = 0;
    uint64_t gpu_bytes = 0;
    Location on_gpu;
    Location on_host;
  };

  // Returns how much of `offered_bytes` can go on the GPU without separating an FP8 weight from its
  // scales, which are written together. Only for a part with no arrangement.
  static uint64_t ChooseGpuBytes(absl::Span<const tensors::LocalShard> shards,
                                 uint64_t offered_bytes);

  // `shards` are all the shards that the part will have. `has_replicas` means that the daemon may
  // compare them with other ranks' shards. The segments and `threads` must outlive the writer.
  PartWriter(const Target& target, ThreadPool& threads,
             absl::Span<const tensors::LocalShard> shards, bool has_replicas);

  // Where the start of the part is. Sources must be able to copy to this place.
  tensors::Place place() const { return Locate(0).place; }

  // Copies the next shards whole, leaving gaps for any CutParts. Returns each shard's location.
  absl::StatusOr<std::vector<Location>> Append(absl::Span<const tensors::LocalShard> shards,
                                               const ProgressCallback& on_progress);

  // The locations of all the shards appended so far.
  const std::vector<Location>& locations() const { return locations_; }

  // An alternative to Append: copies all the shards, cut into the boxes that readers want. No shard
  // may need FP8 quantisation.
  absl::Status Arrange(absl::Span<const tensors::LocalShard> shards,
                       const v1::Arrangement& arrangement, const ProgressCallback& on_progress);

  // Adds the checksums to `request`. Call it after all shards, and their CutParts, are written.
  absl::Status Finish(v1::EndPushRequest& request);

 private:
  // Copies that are run together.
  struct Batch {
    std::vector<CopyOp> on_host;                        // Host to host, in the part's order.
    std::map<GpuStream, std::vector<CopyOp>> on_gpu;    // Within the GPU.
    std::vector<std::pair<GpuStream, CopyOp>> spilled;  // GPU to pinned host memory, in order.
    tensors::Copies others;
    uint64_t bytes = 0;
    bool is_all_on_host = true;
  };

  struct Block {
    uint64_t start_bytes = 0;
    uint64_t end_bytes = 0;
  };

  Location Locate(uint64_t offset_bytes) const;
  absl::StatusOr<Location> Reserve(uint64_t size_bytes);
  static void Add(CopyOp op, const tensors::Place& source, const tensors::Place& target,
                  Batch& batch);
  static void Pad(const Location& start, uint64_t size_bytes, Batch& batch);
  absl::Status Run(Batch batch, bool is_whole_part, const ProgressCallback& on_progress);
  absl::Status RunOnGpu(const Batch& batch, bool is_whole_part);
  absl::Status Spill(const Batch& batch);

  std::span<std::byte> OnHost(const Block& block) const;
  void SetBlocks(std::vector<Block> blocks);
  absl::Status MendSeam();
  void HashOnHost(uint64_t written_bytes);
  absl::Status HashOnGpu(absl::Span<const CopyOp> last_copies = {}, Gpu::Stream stream = {});
  absl::Status HashSources(absl::Span<const tensors::LocalShard> shards);

  const Target target_;
  ThreadPool& threads_;
  const size_t shard_count_;
  uint64_t end_bytes_ = 0;
  std::vector<Location> locations_;
  bool has_gaps_ = false;  // CutParts are still unwritten, so hashing waits for Finish.

  std::vector<Block> blocks_;
  std::vector<uint64_t> block_checksums_;
  size_t next_on_host_ = 0;  // The first block that is neither hashed nor wholly on the GPU.
  bool has_hashed_on_gpu_ = false;

  // Absent unless the checksums of whole shards will be sent.
  std::optional<std::vector<uint64_t>> shard_checksums_;
  std::vector<std::span<const std::byte>> whole_shards_;
};

}  // namespace rdmad::push
