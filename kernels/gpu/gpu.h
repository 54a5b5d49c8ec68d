#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/mutex.h"
#include "kernels/gpu/workspace.h"

namespace rdmad {

// Copies, casts and checksums on one GPU, with the same results as on the CPU. Thread-safe.
//
// Each call returns when its work is done. Given a stream, that work follows all that was queued
// there before. Without one, it runs on a stream of its own. No other stream is waited for.
class Gpu {
 public:
  using Stream = std::optional<GpuStream>;

  static absl::StatusOr<std::shared_ptr<Gpu>> Open(GpuDriver& driver, const GpuInfo& info,
                                                   GpuDriver::Use use = GpuDriver::Use::kAsGuest);

  explicit Gpu(std::shared_ptr<GpuContext> context) : context_(std::move(context)) {}

  GpuContext& context() const { return *context_; }
  const GpuInfo& info() const { return context_->info(); }

  // The next two are one launch each. Both sides must be this GPU's memory, or pinned for it.
  absl::Status Copy(absl::Span<const CopyOp> ops, Stream stream = {});

  // Each target must be dense and start on a multiple of 16, and is padded with zeros to the next.
  absl::Status Pack(absl::Span<const CopyOp> ops, Stream stream = {});

  // As Pack, for targets in ascending order, and returns the checksums that `ranges` then have.
  // What the copies write is hashed on its way, and a second launch reads only what that left out.
  absl::StatusOr<std::vector<uint64_t>> Snapshot(
      absl::Span<const CopyOp> ops, absl::Span<const std::span<const std::byte>> ranges,
      Stream stream = {});

  absl::StatusOr<std::vector<uint64_t>> Checksum(
      absl::Span<const std::span<const std::byte>> ranges);

  // The checksum that each target would have after Pack, with nothing written.
  absl::StatusOr<std::vector<uint64_t>> ChecksumSources(absl::Span<const CopyOp> ops,
                                                        Stream stream = {});

  // As RunFp8, in one launch. Both sides are as for Copy.
  absl::StatusOr<std::vector<uint32_t>> Quantise(absl::Span<const Fp8Op> ops, Stream stream = {});

  // From and to any host memory.
  absl::Status Upload(absl::Span<const CopyOp> ops, ThreadPool& threads, Stream stream = {});
  absl::Status Download(absl::Span<const CopyOp> ops, ThreadPool& threads, Stream stream = {});

  absl::StatusOr<gpu::Batch::Results> Run(const gpu::Batch& batch);

  // A batch of one such copy.
  absl::Status CopyBytes(std::byte* target, std::span<const std::byte> source);

 private:
  absl::Status WithWorkspace(Stream stream,
                             absl::FunctionRef<absl::Status(gpu::Workspace&, GpuStream)> work);
  absl::StatusOr<std::unique_ptr<gpu::Workspace>> TakeWorkspace(bool patient);

  const std::shared_ptr<GpuContext> context_;
  Mutex mutex_;
  CondVar returned_;
  std::vector<std::unique_ptr<gpu::Workspace>> idle_ ABSL_GUARDED_BY(mutex_);
  size_t workspaces_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stuck_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmad
