// One rank's snapshot and install of the reference workload on a GPU, beside the GPU's own copies.
// Prints JSON: the median seconds of each. They run from the call until it returns, so they include
// the table's upload, the launch and the wait.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/clock.h"
#include "common/status.h"
#include "daemon/plan/piece.h"
#include "kernels/gpu/gpu.h"
#include "kernels/gpu/pinned_mapping.h"
#include "tests/support/daemon_names.h"
#include "tests/support/rank_weights.h"

namespace rdmad::test {
namespace {

constexpr int kRanks = 2;
constexpr int kWarmUps = 3;
constexpr uint64_t kBatchBytes = 256 * kMiB;

// One rank's boxes, laid end to end as in a segment.
struct Share {
  Share(bool tensor_parallel, int rank) {
    for (const TensorPlan& tensor : Qwen3(tensor_parallel)) {
      Box& box = boxes.emplace_back(Box::Whole(tensor.shape));
      if (tensor.cut) {
        const Interval chunk = Chunk(box.extent[*tensor.cut], kRanks, rank);
        box.offset[*tensor.cut] = chunk.offset;
        box.extent[*tensor.cut] = chunk.extent;
      }
      offsets.push_back(size_bytes);
      size_bytes += RoundUp(ByteCount(DType::kBF16, box), kShardAlignmentBytes);
    }
  }

  std::vector<Box> boxes;
  std::vector<uint64_t> offsets;
  uint64_t size_bytes = 0;
};

absl::Status AddCopies(const Share& from, std::byte* source, const Share& to, std::byte* target,
                       std::vector<CopyOp>& ops) {
  for (size_t i = 0; i < from.boxes.size(); ++i) {
    const std::optional<Box> common = Intersect(from.boxes[i], to.boxes[i]);
    if (!common) continue;
    RDMAD_ASSIGN_OR_RETURN(ops.emplace_back(), PlanCopy(DType::kBF16, *common,
                                                        {source + from.offsets[i], from.boxes[i]},
                                                        {target + to.offsets[i], to.boxes[i]}));
  }
  return absl::OkStatus();
}

class Bench {
 public:
  Bench(Gpu& gpu, int repeats) : gpu_(gpu), repeats_(repeats) {}

  absl::StatusOr<nlohmann::json> Run() {
    const uint64_t size = trainers_[0].size_bytes;
    results_["bytes"] = size;
    RDMAD_ASSIGN_OR_RETURN(
        const auto live,
        gpu_.context().AllocateScratch(server_.size_bytes, GpuContext::Scratch::kOnDevice));
    RDMAD_ASSIGN_OR_RETURN(const auto segments, gpu_.context().Allocate(kRanks * size));
    RDMAD_RETURN_IF_ERROR(Measure("device", live.get(), segments->data(), segments->data()));

    const UniqueFd file(memfd_create("segments", MFD_CLOEXEC));
    if (ftruncate(file.get(), static_cast<off_t>(kRanks * size)) != 0)
      return ErrnoError(errno, "ftruncate");
    RDMAD_ASSIGN_OR_RETURN(const Mapping host, Mapping::Of(file.get(), Access::kReadWrite));
    RDMAD_ASSIGN_OR_RETURN(
        const auto pin, gpu_.context().Pin({host.data(), host.size_bytes()}, Access::kReadWrite));
    RDMAD_ASSIGN_OR_RETURN(const auto as_reader,
                           PinnedMapping::Make(file.get(), Access::kReadOnly, gpu_.context()));
    RDMAD_RETURN_IF_ERROR(as_reader->Pin(0, host.size_bytes()));
    RDMAD_RETURN_IF_ERROR(Measure("host", live.get(), host.data(), as_reader->mapping().data()));
    RDMAD_RETURN_IF_ERROR(Time(results_["host"]["pieces_out"],
                               [&] { return CopyPieces(host.data(), live.get(), size); }));
    RDMAD_RETURN_IF_ERROR(Time(results_["host"]["pieces_in"],
                               [&] { return CopyPieces(live.get(), host.data(), size); }));
    return results_;
  }

 private:
  absl::Status Measure(const std::string& where, std::byte* live, std::byte* segments,
                       std::byte* readable) {
    const uint64_t size = trainers_[0].size_bytes;
    std::vector<CopyOp> snapshot;
    std::vector<CopyOp> install;
    RDMAD_RETURN_IF_ERROR(AddCopies(trainers_[0], live, trainers_[0], segments, snapshot));
    for (int rank = 0; rank < kRanks; ++rank) {
      RDMAD_RETURN_IF_ERROR(
          AddCopies(trainers_.at(rank), readable + (rank * size), server_, live, install));
    }
    std::vector<std::span<const std::byte>> blocks;
    for (uint64_t at = 0; at < size; at += kPartBlockBytes) {
      blocks.emplace_back(segments + at, std::min(kPartBlockBytes, size - at));
    }
    // A push leaves it to the CPU to hash what goes to the host.
    const auto take_snapshot = [&] {
      return where == "host" ? gpu_.Pack(snapshot) : gpu_.Snapshot(snapshot, blocks).status();
    };
    nlohmann::json& times = results_[where];
    if (where == "device") {  // One of several ranks also hashes each shard, to compare replicas.
      std::vector<std::span<const std::byte>> ranges = blocks;
      for (const CopyOp& op : snapshot) ranges.emplace_back(op.target, op.TotalBytes());
      RDMAD_RETURN_IF_ERROR(Time(times["snapshot_with_replicas"],
                                 [&] { return gpu_.Snapshot(snapshot, ranges).status(); }));
    }
    RDMAD_RETURN_IF_ERROR(
        Time(times["memcpy_out"], [&] { return gpu_.CopyBytes(segments, {live, size}); }));
    RDMAD_RETURN_IF_ERROR(Time(times["snapshot"], take_snapshot));
    RDMAD_RETURN_IF_ERROR(
        Time(times["memcpy_in"], [&] { return gpu_.CopyBytes(live, {segments, size}); }));
    return Time(times["install"], [&] { return gpu_.Copy(install); });
  }

  // As the daemon does for a transport that needs host memory.
  absl::Status CopyPieces(std::byte* target, const std::byte* source, uint64_t size) {
    for (uint64_t start = 0; start < size; start += kBatchBytes) {
      gpu::Batch batch;
      for (uint64_t at = start; at < std::min(size, start + kBatchBytes); at += kMaxPieceBytes) {
        batch.byte_copies.push_back(
            {{source + at, std::min(kMaxPieceBytes, size - at)}, target + at});
      }
      RDMAD_RETURN_IF_ERROR(gpu_.Run(batch).status());
    }
    return absl::OkStatus();
  }

  absl::Status Time(nlohmann::json& median, absl::FunctionRef<absl::Status()> work) const {
    std::vector<double> seconds;
    for (int i = -std::min(kWarmUps, repeats_ - 1); i < repeats_; ++i) {
      const absl::Time start = MonotonicNow();
      RDMAD_RETURN_IF_ERROR(work());
      if (i >= 0) seconds.push_back(absl::ToDoubleSeconds(MonotonicNow() - start));
    }
    std::ranges::sort(seconds);
    median = seconds[seconds.size() / 2];
    return absl::OkStatus();
  }

  Gpu& gpu_;
  const int repeats_;
  const std::array<Share, kRanks> trainers_ = {Share(false, 0), Share(false, 1)};
  const Share server_{/*tensor_parallel=*/true, 0};
  nlohmann::json results_;
};

absl::StatusOr<nlohmann::json> Run(int repeats) {
  RDMAD_ASSIGN_OR_RETURN(const auto driver, GpuDriver::Load());
  RDMAD_ASSIGN_OR_RETURN(const auto gpu, Gpu::Open(*driver, driver->gpus().front()));
  RDMAD_ASSIGN_OR_RETURN(nlohmann::json results, Bench(*gpu, repeats).Run());
  results["gpu"] = gpu->info().name;
  for (const Box& box : Share(false, 0).boxes) results["shapes"].push_back(box.extent);
  return results;
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  const auto results = rdmad::test::Run(argc > 1 ? std::max(1, std::stoi(argv[1])) : 21);
  if (!results.ok()) {
    std::cerr << results.status().message() << '\n';
    return 1;
  }
  std::cout << *results << '\n';
  return 0;
}
