#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "common/mutex.h"
#include "common/poller.h"

namespace rdmad::libfabric {

// The thread that drives one NIC's endpoints. EFA's queues have no descriptor to sleep on, and a
// holder is not told of the reads that it serves. So this polls: hard while there is work or may
// be, and ever more rarely afterwards. Thread-safe.
class Progress {
 public:
  Progress();
  ~Progress();

  // Steps `source` until it has finished. A step that returns kTick says that it is idle.
  void Wake(std::shared_ptr<Poller::Source> source);

  // A peer is about to read from this node.
  void ExpectTraffic();

  // Keeps `memory` until a while after the result is gone. A provider that emulates reads may still
  // be copying from a segment that a vanished reader left behind, and would fault if it were
  // unmapped (ALONE).
  std::shared_ptr<void> Linger(std::shared_ptr<const void> memory);

 private:
  struct Lingering {
    Mutex mutex;
    std::deque<std::pair<absl::Time, std::shared_ptr<const void>>> until ABSL_GUARDED_BY(mutex);
  };

  void ReleaseOverdue();
  void Run();

  Mutex mutex_;
  CondVar wake_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::shared_ptr<Poller::Source>> added_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<Lingering> lingering_ = std::make_shared<Lingering>();
  std::thread thread_;
};

}  // namespace rdmad::libfabric
