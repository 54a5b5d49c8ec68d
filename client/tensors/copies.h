#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <tuple>
#include <vector>

#include "client/tensors/place.h"

namespace rdmad::tensors {

// Returns false only for two different GPUs.
inline bool CanCopy(const Place& a, const Place& b) {
  return a.on_host || b.on_host || a.gpu == b.gpu;
}

// A set of copies between any places. They are batched by processor, so that each GPU and stream
// needs only one launch.
class Copies {
 public:
  // Requires CanCopy(source, target). `region` identifies the source memory, for MoveSources.
  void Add(CopyOp op, const Place& source, const Place& target, uint32_t region = 0);

  // Adds `distances_bytes[region]`, modulo 2^64, to each copy's source address. The new memory must
  // be in the same Place as the old.
  void MoveSources(absl::Span<const uintptr_t> distances_bytes);

  // Splits copies to a GPU into one set for each of `starts`, which must ascend. A copy goes to the
  // last set that starts at or before its target.
  std::vector<Copies> SplitByTarget(absl::Span<const uintptr_t> starts) const;

  // Adds `distance_bytes` to the target of each copy to a GPU, and moves the copies to `stream`.
  void MoveTargets(uintptr_t distance_bytes, GpuStream stream);

  // Returns when all copies are done. Only a GPU copy can fail. `on_host_progress` is called
  // periodically with the number of bytes that the CPU has copied.
  absl::Status Run(ThreadPool& threads,
                   const std::function<void(uint64_t)>& on_host_progress = nullptr) const;

  const std::vector<CopyOp>& on_host() const { return on_host_.ops; }

 private:
  enum class Way : uint8_t { kDirect, kUpload, kDownload };

  struct Batch {
    void Add(CopyOp op, uint32_t region);
    void MoveSources(absl::Span<const uintptr_t> distances_bytes);

    std::vector<CopyOp> ops;
    std::vector<uint32_t> regions;  // One for each op.
  };

  Batch on_host_;
  std::map<std::tuple<Gpu*, GpuStream, Way>, Batch> on_gpus_;
};

// Runs one copy.
absl::Status RunCopy(const CopyOp& op, const Place& source, const Place& target,
                     ThreadPool& threads);

}  // namespace rdmad::tensors
