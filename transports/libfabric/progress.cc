#include "transports/libfabric/progress.h"

#include <algorithm>
#include <set>

#include "common/clock.h"
#include "common/thread_pool.h"

namespace rdmad::libfabric {
namespace {

// The nap is this share of the time since there was last any work.
constexpr int kNapDivisor = 1000;
constexpr absl::Duration kShortestNap = absl::Microseconds(10);
constexpr absl::Duration kLongestNap = absl::Milliseconds(50);

}  // namespace

Progress::Progress() : thread_(StartThread("rdmad-fabric", [this] { Run(); })) {}

Progress::~Progress() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyOne();
  thread_.join();
}

void Progress::Wake(std::shared_ptr<Poller::Source> source) {
  {
    const MutexLock lock(mutex_);
    added_.push_back(std::move(source));
  }
  ExpectTraffic();
}

void Progress::ExpectTraffic() {
  const MutexLock lock(mutex_);
  woken_ = true;
  wake_.NotifyOne();
}

std::function<void(std::shared_ptr<const void>)> Progress::Lingerer() const {
  return [weak = std::weak_ptr(lingering_)](std::shared_ptr<const void> memory) {
    const std::shared_ptr<Lingering> lingering = weak.lock();
    if (lingering == nullptr) return;  // Nothing drives the provider any more.
    const MutexLock lock(lingering->mutex);
    lingering->until.emplace_back(MonotonicNow() + kLingerTime, std::move(memory));
  };
}

void Progress::ReleaseOverdue() {
  std::vector<std::shared_ptr<const void>> overdue;  // Released without the lock: they may nest.
  const MutexLock lock(lingering_->mutex);
  for (auto& queue = lingering_->until; !queue.empty() && queue.front().first < MonotonicNow();
       queue.pop_front()) {
    overdue.push_back(std::move(queue.front().second));
  }
}

void Progress::Run() {
  std::set<std::shared_ptr<Poller::Source>> sources;
  absl::Time last_work = MonotonicNow();
  while (true) {
    {
      const MutexLock lock(mutex_);
      const absl::Duration nap =
          std::clamp((MonotonicNow() - last_work) / kNapDivisor, kShortestNap, kLongestNap);
      wake_.WaitFor(mutex_, nap,
                    [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || woken_; });
      if (stopping_) return;
      if (std::exchange(woken_, false)) last_work = MonotonicNow();
      sources.insert(added_.begin(), added_.end());
      added_.clear();
    }
    ReleaseOverdue();
    std::erase_if(sources, [&](const std::shared_ptr<Poller::Source>& source) {
      const Poller::Next next = source->Step();
      if (next != Poller::Next::kTick) last_work = MonotonicNow();
      return next == Poller::Next::kFinished;
    });
  }
}

}  // namespace rdmad::libfabric
