#include "kernels/gpu/gpu.h"

#include <utility>

#include "common/status.h"

namespace rdmad {
namespace {

using gpu::Output;
using gpu::Workspace;

// The most calls that run on one GPU at once. Each needs a workspace, which pins host memory.
constexpr size_t kMostWorkspaces = 4;

// How long a call waits for a workspace before it takes the GPU to have hung. See TakeWorkspace.
constexpr std::chrono::seconds kPatience(10);

}  // namespace

absl::StatusOr<std::shared_ptr<Gpu>> Gpu::Open(GpuDriver& driver, const GpuInfo& info,
                                               GpuDriver::Use use) {
  RDMAD_ASSIGN_OR_RETURN(auto context, driver.Open(info, use));
  auto gpu = std::make_shared<Gpu>(std::move(context));
  const MutexLock lock(gpu->mutex_);
  RDMAD_ASSIGN_OR_RETURN(gpu->idle_.emplace_back(), Workspace::Make(gpu->context()));
  gpu->workspaces_ = 1;
  return gpu;
}

absl::Status Gpu::Copy(absl::Span<const CopyOp> ops, Stream stream) {
  return WithWorkspace(
      stream, [&](Workspace& space, GpuStream on) { return space.Run(ops, Output::kExact, on); });
}

absl::Status Gpu::Pack(absl::Span<const CopyOp> ops, Stream stream) {
  return WithWorkspace(
      stream, [&](Workspace& space, GpuStream on) { return space.Run(ops, Output::kPadded, on); });
}

absl::StatusOr<std::vector<uint64_t>> Gpu::Snapshot(
    absl::Span<const CopyOp> ops, absl::Span<const std::span<const std::byte>> ranges,
    Stream stream) {
  const gpu::SnapshotPlan plan(ops, ranges);
  absl::StatusOr<std::vector<uint64_t>> checksums;
  RDMAD_RETURN_IF_ERROR(WithWorkspace(stream, [&](Workspace& space, GpuStream on) {
    checksums = space.Run(plan, on);
    return checksums.status();
  }));
  return checksums;
}

absl::StatusOr<std::vector<uint64_t>> Gpu::Checksum(
    absl::Span<const std::span<const std::byte>> ranges) {
  RDMAD_ASSIGN_OR_RETURN(gpu::Batch::Results results,
                         Run({.hashed = {ranges.begin(), ranges.end()}}));
  return std::move(results.checksums);
}

absl::StatusOr<std::vector<uint64_t>> Gpu::ChecksumSources(absl::Span<const CopyOp> ops,
                                                           Stream stream) {
  std::vector<uint64_t> checksums;
  RDMAD_RETURN_IF_ERROR(WithWorkspace(stream, [&](Workspace& space, GpuStream on) {
    return space.Run(ops, Output::kNone, on, &checksums);
  }));
  return checksums;
}

absl::StatusOr<std::vector<uint32_t>> Gpu::Quantise(absl::Span<const Fp8Op> ops, Stream stream) {
  std::vector<uint32_t> largest;
  RDMAD_RETURN_IF_ERROR(WithWorkspace(
      stream, [&](Workspace& space, GpuStream on) { return space.Quantise(ops, on, largest); }));
  return largest;
}

absl::Status Gpu::Upload(absl::Span<const CopyOp> ops, ThreadPool& threads, Stream stream) {
  return WithWorkspace(
      stream, [&](Workspace& space, GpuStream on) { return space.Upload(ops, on, threads); });
}

absl::Status Gpu::Download(absl::Span<const CopyOp> ops, ThreadPool& threads, Stream stream) {
  return WithWorkspace(
      stream, [&](Workspace& space, GpuStream on) { return space.Download(ops, on, threads); });
}

absl::StatusOr<gpu::Batch::Results> Gpu::Run(const gpu::Batch& batch) {
  absl::StatusOr<gpu::Batch::Results> results;
  RDMAD_RETURN_IF_ERROR(WithWorkspace({}, [&](Workspace& space, GpuStream on) {
    results = space.Run(batch, on);
    return results.status();
  }));
  return results;
}

absl::Status Gpu::CopyBytes(std::byte* target, std::span<const std::byte> source) {
  return Run({.byte_copies = {{source, target}}}).status();
}

absl::Status Gpu::WithWorkspace(Stream stream,
                                absl::FunctionRef<absl::Status(Workspace&, GpuStream)> work) {
  const auto give_back = [this](Workspace* used) {
    const MutexLock lock(mutex_);
    idle_.emplace_back(used);
    stuck_ = false;
    returned_.NotifyOne();
  };
  RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<Workspace> taken,
                         TakeWorkspace(/*patient=*/stream.has_value()));
  const std::unique_ptr<Workspace, decltype(give_back)> space(taken.release(), give_back);
  return work(*space, stream.value_or(space->own_stream()));
}

// At least one workspace exists, so if another cannot be made, wait for one. A `patient` call uses
// the caller's stream, which may be busy for any length of time, so it waits without limit. Our own
// streams stay busy only if the GPU has hung, so other calls time out rather than block every
// worker thread (ALONE).
absl::StatusOr<std::unique_ptr<Workspace>> Gpu::TakeWorkspace(bool patient) {
  MutexLock lock(mutex_);
  if (idle_.empty() && workspaces_ < kMostWorkspaces) {
    ++workspaces_;
    lock.Unlock();
    if (auto made = Workspace::Make(*context_); made.ok()) return *std::move(made);
    lock.Lock();
    --workspaces_;
  }
  const auto has_idle = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !idle_.empty(); };
  if (patient) {
    returned_.Wait(mutex_, has_idle);
  } else if (stuck_ || !returned_.WaitFor(mutex_, absl::FromChrono(kPatience), has_idle)) {
    stuck_ = true;
    return DeadlineExceeded("CUDA did not answer within %d s", kPatience.count());
  }
  std::unique_ptr<Workspace> space = std::move(idle_.back());
  idle_.pop_back();
  return space;
}

}  // namespace rdmad
