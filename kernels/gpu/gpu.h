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
// Each call returns when its work is done. Given a stream, the work runs after all that was queued
// on that stream. Without one, it runs on a private stream. No other stream is waited for.
class Gpu {
 public:
  using Stream = std::optional<GpuStream>;

  static absl::StatusOr<std::shared_ptr<Gpu>> Open(GpuDriver& driver, const GpuInfo& info,
                                                   GpuDriver::Use use = GpuDriver::Use::kAsGuest);

  explicit Gpu(std::shared_ptr<GpuContext> context) : context_(std::move(context)) {}

  GpuContext& context() const { return *context_; }
  const GpuInfo& info() const { return context_->info(); }

  // Runs the copies in one launch. Both sides must be this GPU's memory, or pinned for it.
  absl::Status Copy(absl::Span<const CopyOp> ops, Stream stream = {});

  // Like Copy, but pads each target with zeros to a multiple of 16 bytes. Each target must be
  // dense, and start on a multiple of 16.
  absl::Status Pack(absl::Span<const CopyOp> ops, Stream stream = {});

  // Like Pack, for targets in ascending order, and returns the checksums of `ranges` afterwards.
  // The copies hash what they write, and a second launch hashes any blocks that they missed.
  absl::StatusOr<std::vector<uint64_t>> Snapshot(
      absl::Span<const CopyOp> ops, absl::Span<const std::span<const std::byte>> ranges,
      Stream stream = {});

  absl::StatusOr<std::vector<uint64_t>> Checksum(
      absl::Span<const std::span<const std::byte>> ranges);

  // Returns the checksum that each target would have after Pack, and writes nothing.
  absl::StatusOr<std::vector<uint64_t>> ChecksumSources(absl::Span<const CopyOp> ops,
                                                        Stream stream = {});

  // Like RunFp8, in one launch. Both sides must be as for Copy.
  absl::StatusOr<std::vector<uint32_t>> Quantise(absl::Span<const Fp8Op> ops, Stream stream = {});

  // Upload copies from, and Download copies to, host memory that need not be pinned.
  absl::Status Upload(absl::Span<const CopyOp> ops, ThreadPool& threads, Stream stream = {});
  absl::Status Download(absl::Span<const CopyOp> ops, ThreadPool& threads, Stream stream = {});

  absl::StatusOr<gpu::Batch::Results> Run(const gpu::Batch& batch);

  // Runs a batch of one Batch::ByteCopy.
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
