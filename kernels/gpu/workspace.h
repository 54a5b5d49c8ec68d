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

  // For ops whose two sides the GPU can reach. If `checksums` is given, it gets one for each op.
  absl::Status Run(absl::Span<const CopyOp> ops, Output output, GpuStream stream,
                   std::vector<uint64_t>* checksums = nullptr);

  // Returns the checksums of the plan's ranges.
  absl::StatusOr<std::vector<uint64_t>> Run(const SnapshotPlan& plan, GpuStream stream);

  absl::StatusOr<Batch::Results> Run(const Batch& batch, GpuStream stream);

  // As the first. `largest` gets each op's largest magnitude.
  absl::Status Quantise(absl::Span<const Fp8Op> ops, GpuStream stream,
                        std::vector<uint32_t>& largest);

  // For ops with ordinary host memory on one side. They pass through two pinned buffers, so that
  // the CPU works on one while the GPU works on the other.
  absl::Status Upload(absl::Span<const CopyOp> ops, GpuStream stream, ThreadPool& threads);
  absl::Status Download(absl::Span<const CopyOp> ops, GpuStream stream, ThreadPool& threads);

 private:
  // What fills a buffer: copies into it, and copies out of it.
  struct Load {
    std::vector<CopyOp> in;
    std::vector<CopyOp> out;
  };

  explicit Workspace(GpuContext& context) : context_(context) {}

  // Queues launches, and waits only if it runs out of room. By the next Finish, `results` has what
  // each thread block gave.
  template <typename Op>
  absl::Status Start(absl::Span<const Op> ops, Output output, GpuStream stream,
                     std::vector<uint64_t>* results = nullptr);
  absl::Status Finish(absl::Status started, GpuStream stream);
  absl::Status Wait(GpuStream stream);
  std::vector<Load> PlanLoads(absl::Span<const CopyOp> ops) const;

  GpuContext& context_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<std::byte> table_;
  std::shared_ptr<std::byte> table_draft_;  // This and the rest are on the host.
  std::shared_ptr<std::byte> hashes_;
  std::shared_ptr<std::byte> buffers_;

  // What the queued launches use.
  uint64_t table_bytes_ = 0;
  uint64_t hash_count_ = 0;
  std::vector<std::pair<std::vector<uint64_t>*, uint64_t>> awaited_;  // With each one's count.
};

}  // namespace rdmad::gpu
