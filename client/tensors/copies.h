#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <tuple>
#include <vector>

#include "client/tensors/place.h"

namespace rdmad::tensors {

// False only between two GPUs.
inline bool CanCopy(const Place& a, const Place& b) {
  return a.on_host || b.on_host || a.gpu == b.gpu;
}

// Copies between any places, sorted by what will run them, so that each GPU and stream gets one
// launch for all that it can reach.
class Copies {
 public:
  // CanCopy must hold. `region` numbers the memory that it reads, for MoveSources.
  void Add(CopyOp op, const Place& source, const Place& target, uint32_t region = 0);

  // Has each copy read from `distances_bytes[region]` further on, modulo 2^64, in the same place.
  void MoveSources(absl::Span<const uintptr_t> distances_bytes);

  // These two are for copies to a GPU. The first puts each in the last list that starts at or
  // before its target, and `starts` must ascend.
  std::vector<Copies> SplitByTarget(absl::Span<const uintptr_t> starts) const;
  void MoveTargets(uintptr_t distance_bytes, GpuStream stream);

  // Returns when all are done. Only a GPU can fail. `on_host_progress` is told, now and then, how
  // many bytes the CPU has copied.
  absl::Status Run(ThreadPool& threads,
                   const std::function<void(uint64_t)>& on_host_progress = nullptr) const;

  const std::vector<CopyOp>& on_host() const { return on_host_.ops; }

 private:
  enum class Way : uint8_t { kDirect, kUpload, kDownload };

  struct Batch {
    void Add(CopyOp op, uint32_t region);
    void MoveSources(absl::Span<const uintptr_t> distances_bytes);

    std::vector<CopyOp> ops;
    std::vector<uint32_t> regions;  // Of each.
  };

  Batch on_host_;
  std::map<std::tuple<Gpu*, GpuStream, Way>, Batch> on_gpus_;
};

// Runs one copy.
absl::Status RunCopy(const CopyOp& op, const Place& source, const Place& target,
                     ThreadPool& threads);

}  // namespace rdmad::tensors
