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

// By then the catalog has given up on a vanished reader, and its endpoint has been forgotten.
inline constexpr absl::Duration kLingerTime = absl::Seconds(30);

// The thread that drives one NIC's endpoints. EFA's queues have no descriptor to sleep on, and a
// holder is not told of the reads that it serves. So this polls: hard while there is work or may
// be, and ever more rarely afterwards. Thread-safe.
class Progress {
 public:
  ~Progress();

  // Starts the thread, which steps `endpoints` all the time. Call it once, before all else.
  void Start(std::vector<std::shared_ptr<Poller::Source>> endpoints);

  // Steps `source` until it has finished, or says by kTick that it is idle.
  void Wake(std::shared_ptr<Poller::Source> source);

  // A peer is about to read from this node.
  void ExpectTraffic();

  // How long in all the thread has been late for a round. A provider builds its pools as they are
  // first used, which takes seconds where many ports share few cores.
  absl::Duration TimeUnattended() const;

  // Gives a function that keeps memory for kLingerTime, or for as long as this lives. A software
  // provider may still be sending from a region that a vanished reader left behind, and would fault
  // if it were unmapped (ALONE).
  std::function<void(std::shared_ptr<const void>)> Lingerer() const;

 private:
  struct Lingering {
    Mutex mutex;
    std::deque<std::pair<absl::Time, std::shared_ptr<const void>>> until ABSL_GUARDED_BY(mutex);
  };

  absl::Duration LatenessAt(absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseOverdue();
  void Run();

  // Only the thread touches these, and they outlive it: releasing one can wait for the provider.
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
