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
  // CanCopy must hold.
  void Add(CopyOp op, const Place& source, const Place& target);

  // Returns when all are done. Only a GPU can fail. `on_host_progress` is told, now and then, how
  // many bytes the CPU has copied.
  absl::Status Run(ThreadPool& threads,
                   const std::function<void(uint64_t)>& on_host_progress = nullptr) const;

  const std::vector<CopyOp>& on_host() const { return on_host_; }

 private:
  enum class Way : uint8_t { kDirect, kUpload, kDownload };

  std::vector<CopyOp> on_host_;
  std::map<std::tuple<Gpu*, GpuStream, Way>, std::vector<CopyOp>> on_gpus_;
};

// Runs one copy.
absl::Status RunCopy(const CopyOp& op, const Place& source, const Place& target,
                     ThreadPool& threads);

}  // namespace rdmad::tensors
