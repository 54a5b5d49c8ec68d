#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "common/mutex.h"
#include "common/poller.h"

namespace rdmad::libfabric {

// Long enough for the catalog to give up on a vanished reader, and for the holder to forget it.
inline constexpr absl::Duration kLingerTime = absl::Seconds(30);

// The thread that drives one NIC's endpoints. EFA's queues have no descriptor to sleep on, and a
// holder is not notified of the reads that it serves. So the thread polls: rapidly while there is
// or may be work, and less and less often afterwards. Thread-safe.
class Progress {
 public:
  ~Progress();

  // Starts the thread, which steps `endpoints` in every round. Call it once, before other methods.
  void Start(std::vector<std::shared_ptr<Poller::Source>> endpoints);

  // Steps `source` in every round until it returns kFinished, or kTick to say that it is idle.
  void Wake(std::shared_ptr<Poller::Source> source);

  // Resumes rapid polling, because a peer is about to read from this node.
  void ExpectTraffic();

  // Returns the total time by which the thread's rounds have been late. A provider builds its pools
  // on first use, which can take seconds where many ports share few cores.
  absl::Duration TimeUnattended() const;

  // Returns a function that keeps memory alive for kLingerTime, or until this object is destroyed.
  // A software provider may still be sending from a region to a vanished reader, and would fault if
  // the region were unmapped (ALONE).
  std::function<void(std::shared_ptr<const void>)> Lingerer() const;

 private:
  struct Lingering {
    Mutex mutex;
    std::deque<std::pair<absl::Time, std::shared_ptr<const void>>> until ABSL_GUARDED_BY(mutex);
  };

  absl::Duration LatenessAt(absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseOverdue();
  void Run();

  // Only the thread touches these. They outlive it, since destroying one can wait for the provider.
  std::vector<std::shared_ptr<Poller::Source>> endpoints_;
  std::vector<std::shared_ptr<Poller::Source>> busy_;

  mutable Mutex mutex_;
  CondVar wake_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::shared_ptr<Poller::Source>> added_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_round_ ABSL_GUARDED_BY(mutex_) = MonotonicNow();
  absl::Duration past_lateness_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<Lingering> lingering_ = std::make_shared<Lingering>();
  std::thread thread_;
};

}  // namespace rdmad::libfabric
