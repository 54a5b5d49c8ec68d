#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/copy.h"
#include "kernels/fp8.h"
#include "kernels/gpu/batch.h"
#include "kernels/gpu/driver.h"
#include "kernels/gpu/snapshot_plan.h"

namespace rdmad::gpu {

// The fixed memory that one thread needs to run copies of any number and size. Nothing is allocated
// later, so a GPU that has filled up cannot fail an install (WHOLE).
//
// Each call queues its work on `stream`, and returns once that is done, even after an error.
class Workspace {
 public:
  static absl::StatusOr<std::unique_ptr<Workspace>> Make(GpuContext& context);

  GpuStream own_stream() const { return stream_.get(); }

  // Runs ops whose two sides the GPU can reach. If `checksums` is given, it receives one for each
  // op.
  absl::Status Run(absl::Span<const CopyOp> ops, Output output, GpuStream stream,
                   std::vector<uint64_t>* checksums = nullptr);

  // Returns the checksums of the plan's ranges.
  absl::StatusOr<std::vector<uint64_t>> Run(const SnapshotPlan& plan, GpuStream stream);

  absl::StatusOr<Batch::Results> Run(const Batch& batch, GpuStream stream);

  // Runs ops whose two sides the GPU can reach. `largest` receives each op's largest magnitude.
  absl::Status Quantise(absl::Span<const Fp8Op> ops, GpuStream stream,
                        std::vector<uint32_t>& largest);

  // For ops with pageable host memory on one side. The bytes pass through two pinned buffers, so
  // that the CPU works on one while the GPU works on the other.
  absl::Status Upload(absl::Span<const CopyOp> ops, GpuStream stream, ThreadPool& threads);
  absl::Status Download(absl::Span<const CopyOp> ops, GpuStream stream, ThreadPool& threads);

 private:
  // One filling of a buffer: the copies into it, and the copies out of it.
  struct Load {
    std::vector<CopyOp> in;
    std::vector<CopyOp> out;
  };

  explicit Workspace(GpuContext& context) : context_(context) {}

  // Queues launches, and waits only if the table or the result buffer fills up. After the next
  // Finish, `results` has each thread block's result.
  template <typename Op>
  absl::Status Start(absl::Span<const Op> ops, Output output, GpuStream stream,
                     std::vector<uint64_t>* results = nullptr);
  absl::Status Finish(absl::Status started, GpuStream stream);
  absl::Status Wait(GpuStream stream);
  std::vector<Load> PlanLoads(absl::Span<const CopyOp> ops) const;

  GpuContext& context_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<std::byte> table_;
  std::shared_ptr<std::byte> table_draft_;  // This and the next two are pinned host memory.
  std::shared_ptr<std::byte> hashes_;
  std::shared_ptr<std::byte> buffers_;

  // How much of `table_` and `hashes_` the queued launches use.
  uint64_t table_bytes_ = 0;
  uint64_t hash_count_ = 0;

  // For each queued launch, where its results go, and their number.
  std::vector<std::pair<std::vector<uint64_t>*, uint64_t>> awaited_;
};

}  // namespace rdmad::gpu
