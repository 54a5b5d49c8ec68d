#include "client/tensors/copies.h"

#include <utility>

#include "common/status.h"

namespace rdmad::tensors {
namespace {

constexpr uint64_t kProgressStepBytes = 128 * kMiB;

void RunWithProgress(absl::Span<const CopyOp> ops, ThreadPool& threads,
                     const std::function<void(uint64_t)>& on_progress) {
  for (uint64_t done = 0; !ops.empty();) {
    size_t count = 0;
    for (const uint64_t goal = done + kProgressStepBytes; count < ops.size() && done < goal;) {
      done += ops[count++].TotalBytes();
    }
    RunCopies(ops.first(count), threads);
    ops.remove_prefix(count);
    if (!ops.empty()) on_progress(done);
  }
}

}  // namespace

void Copies::Batch::Add(CopyOp op, uint32_t region) {
  ops.push_back(std::move(op));
  regions.push_back(region);
}

void Copies::Batch::MoveSources(absl::Span<const uintptr_t> distances_bytes) {
  for (size_t i = 0; i < ops.size(); ++i) {
    if (ops[i].source == nullptr) continue;  // An empty copy.
    // Use integers, because pointer arithmetic is undefined if the old memory is gone.
    const uintptr_t moved =
        reinterpret_cast<uintptr_t>(ops[i].source) + distances_bytes[regions[i]];
    ops[i].source = reinterpret_cast<const std::byte*>(moved);  // NOLINT(performance-no-int-to-ptr)
  }
}

void Copies::Add(CopyOp op, const Place& source, const Place& target, uint32_t region) {
  if (source.on_host && target.on_host) return on_host_.Add(std::move(op), region);
  Gpu* gpu = source.on_host ? target.gpu : source.gpu;
  Way way = source.on_host ? Way::kUpload : Way::kDownload;
  if (source.gpu == target.gpu) way = Way::kDirect;
  // At most one side is the caller's memory, and only that side has a stream.
  GpuStream stream = source.stream != nullptr ? source.stream : target.stream;
  on_gpus_[{gpu, stream, way}].Add(std::move(op), region);
}

void Copies::MoveSources(absl::Span<const uintptr_t> distances_bytes) {
  on_host_.MoveSources(distances_bytes);
  for (auto& [key, batch] : on_gpus_) batch.MoveSources(distances_bytes);
}

std::vector<Copies> Copies::SplitByTarget(absl::Span<const uintptr_t> starts) const {
  std::vector<Copies> split(starts.size());
  for (const auto& [key, batch] : on_gpus_) {
    for (size_t i = 0; i < batch.ops.size(); ++i) {
      const auto target = reinterpret_cast<uintptr_t>(batch.ops[i].target);
      if (target == 0) continue;  // An empty copy.
      const auto after = std::ranges::upper_bound(starts, target);
      split.at(after - starts.begin() - 1).on_gpus_[key].Add(batch.ops[i], batch.regions[i]);
    }
  }
  return split;
}

void Copies::MoveTargets(uintptr_t distance_bytes, GpuStream stream) {
  for (auto& [key, batch] : std::exchange(on_gpus_, {})) {
    for (CopyOp& op : batch.ops) {
      const uintptr_t moved = reinterpret_cast<uintptr_t>(op.target) + distance_bytes;
      op.target = reinterpret_cast<std::byte*>(moved);  // NOLINT(performance-no-int-to-ptr)
    }
    on_gpus_[{std::get<Gpu*>(key), stream, std::get<Way>(key)}] = std::move(batch);
  }
}

absl::Status Copies::Run(ThreadPool& threads,
                         const std::function<void(uint64_t)>& on_host_progress) const {
  for (const auto& [key, batch] : on_gpus_) {
    const std::vector<CopyOp>& ops = batch.ops;
    const auto [gpu, stream, way] = key;
    if (way == Way::kDirect) RDMAD_RETURN_IF_ERROR(gpu->Copy(ops, stream));
    if (way == Way::kUpload) RDMAD_RETURN_IF_ERROR(gpu->Upload(ops, threads, stream));
    if (way == Way::kDownload) RDMAD_RETURN_IF_ERROR(gpu->Download(ops, threads, stream));
  }
  on_host_progress ? RunWithProgress(on_host_.ops, threads, on_host_progress)
                   : RunCopies(on_host_.ops, threads);
  return absl::OkStatus();
}

absl::Status RunCopy(const CopyOp& op, const Place& source, const Place& target,
                     ThreadPool& threads) {
  Copies copies;
  copies.Add(op, source, target);
  return copies.Run(threads);
}

}  // namespace rdmad::tensors
