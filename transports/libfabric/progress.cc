#include "transports/libfabric/progress.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "common/thread_pool.h"

namespace rdmad::libfabric {
namespace {

// Between rounds the thread sleeps for `idle time / kNapDivisor`, within these limits. So polling
// adds little latency to a busy loop, and costs little CPU on an idle node. The first read from a
// long-idle port waits up to kLongestNap.
constexpr int kNapDivisor = 1000;
constexpr absl::Duration kShortestNap = absl::Microseconds(10);
constexpr absl::Duration kLongestNap = absl::Milliseconds(50);

// A round is late if it starts more than this after the last round. A nap alone is always shorter.
constexpr absl::Duration kLongestRound = absl::Milliseconds(100);

}  // namespace

void Progress::Start(std::vector<std::shared_ptr<Poller::Source>> endpoints) {
  endpoints_ = std::move(endpoints);
  thread_ = StartThread("rdmad-fabric", [this] { Run(); });
}

Progress::~Progress() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyOne();
  if (thread_.joinable()) thread_.join();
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

absl::Duration Progress::TimeUnattended() const {
  const MutexLock lock(mutex_);
  return past_lateness_ + LatenessAt(MonotonicNow());
}

absl::Duration Progress::LatenessAt(absl::Time now) const {
  return std::max(now - last_round_ - kLongestRound, absl::ZeroDuration());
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
  // Released after unlocking, because a destructor may add more.
  std::vector<std::shared_ptr<const void>> overdue;
  const MutexLock lock(lingering_->mutex);
  for (auto& queue = lingering_->until; !queue.empty() && queue.front().first < MonotonicNow();
       queue.pop_front()) {
    overdue.push_back(std::move(queue.front().second));
  }
}

void Progress::Run() {
  absl::flat_hash_set<const Poller::Source*> is_busy;
  absl::Time last_work = MonotonicNow();
  while (true) {
    {
      const MutexLock lock(mutex_);
      const absl::Duration nap =
          std::clamp((MonotonicNow() - last_work) / kNapDivisor, kShortestNap, kLongestNap);
      wake_.WaitFor(mutex_, nap,
                    [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || woken_; });
      if (stopping_) return;
      const absl::Time now = MonotonicNow();
      past_lateness_ += LatenessAt(now);
      last_round_ = now;
      if (std::exchange(woken_, false)) last_work = now;
      for (std::shared_ptr<Poller::Source>& source : added_) {
        if (is_busy.insert(source.get()).second) busy_.push_back(std::move(source));
      }
      added_.clear();
    }
    ReleaseOverdue();
    for (const std::shared_ptr<Poller::Source>& endpoint : endpoints_) endpoint->Step();
    if (busy_.empty()) continue;
    last_work = MonotonicNow();
    // Rotate, so that the sources take turns to be first at the endpoint's queue.
    std::rotate(busy_.begin(), busy_.begin() + 1, busy_.end());
    std::erase_if(busy_, [&](const std::shared_ptr<Poller::Source>& source) {
      const Poller::Next next = source->Step();
      if (next != Poller::Next::kTick && next != Poller::Next::kFinished) return false;
      is_busy.erase(source.get());
      return true;
    });
  }
}

}  // namespace rdmad::libfabric
