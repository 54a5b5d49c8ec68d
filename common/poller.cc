#include "common/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <utility>

#include "common/clock.h"
#include "common/status.h"
#include "common/thread_pool.h"

namespace rdmad {
namespace {

// The most events for one epoll_wait. The lists of sources also reserve this much, so that they
// rarely reallocate.
constexpr size_t kEventsAtOnce = 64;

uint32_t EventsFor(Poller::Next next) {
  switch (next) {
    case Poller::Next::kReadable:
      return EPOLLIN;
    case Poller::Next::kWritable:
      return EPOLLOUT;
    case Poller::Next::kEither:
      return EPOLLIN | EPOLLOUT;
    case Poller::Next::kTick:
    case Poller::Next::kFinished:
      break;
  }
  return 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Poller>> Poller::Start(const std::string& thread_name) {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll.valid()) return ErrnoError(errno, "epoll_create1");
  UniqueFd doorbell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!doorbell.valid()) return ErrnoError(errno, "eventfd");
  epoll_event event = {.events = EPOLLIN, .data = {.ptr = nullptr}};
  if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, doorbell.get(), &event) != 0) {
    return ErrnoError(errno, "epoll_ctl");
  }
  std::unique_ptr<Poller> poller(new Poller(std::move(epoll), std::move(doorbell)));
  poller->thread_ = StartThread(thread_name, [self = poller.get()] { self->Run(); });
  return poller;
}

Poller::Poller(UniqueFd epoll, UniqueFd doorbell)
    : epoll_(std::move(epoll)), doorbell_(std::move(doorbell)) {
  woken_.reserve(kEventsAtOnce);
}

void Poller::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  Ring();
  if (thread_.joinable()) thread_.join();
}

void Poller::Wake(std::shared_ptr<Source> source) {
  const MutexLock lock(mutex_);
  if (std::exchange(source->woken_, true)) return;
  if (woken_.empty()) Ring();
  woken_.push_back(std::move(source));
}

void Poller::Ring() const { eventfd_write(doorbell_.get(), 1); }

void Poller::Run() {
  std::array<epoll_event, kEventsAtOnce> events = {};
  std::vector<std::shared_ptr<Source>> due;
  std::vector<std::shared_ptr<Source>> woken;
  due.reserve(kEventsAtOnce);
  woken.reserve(kEventsAtOnce);
  absl::Time next_tick = MonotonicNow() + kTickInterval;
  while (true) {
    const int64_t wait_ms =
        entries_.empty()
            ? -1
            : std::max<int64_t>(0, absl::ToInt64Milliseconds(next_tick - MonotonicNow()) + 1);
    const int count =
        epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(wait_ms));
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      if (event.data.ptr != nullptr) {
        due.push_back(entries_.at(static_cast<const Source*>(event.data.ptr)).source);
        continue;
      }
      const MutexLock lock(mutex_);
      if (stopping_) return;
      eventfd_t rings = 0;
      eventfd_read(doorbell_.get(), &rings);
      woken.swap(woken_);
      for (const std::shared_ptr<Source>& source : woken) source->woken_ = false;
    }
    if (const absl::Time now = MonotonicNow(); now >= next_tick) {
      next_tick = now + kTickInterval;
      for (const auto& [key, entry] : entries_) due.push_back(entry.source);
    }
    for (const std::shared_ptr<Source>& source : woken) Advance(source);
    for (const std::shared_ptr<Source>& source : due) {
      if (entries_.contains(source.get())) Advance(source);  // It may just have finished.
    }
    woken.clear();
    due.clear();
  }
}

void Poller::Advance(const std::shared_ptr<Source>& source) {
  const Next next = source->Step();
  Entry& entry = entries_.try_emplace(source.get(), Entry{source}).first->second;
  if (const uint32_t events = EventsFor(next); events != entry.events) {
    int operation = EPOLL_CTL_MOD;
    if (entry.events == 0) operation = EPOLL_CTL_ADD;
    if (events == 0) operation = EPOLL_CTL_DEL;
    epoll_event event = {.events = events, .data = {.ptr = source.get()}};
    // If the kernel has no room for the watch, ticks still drive the source, and retry this.
    if (epoll_ctl(epoll_.get(), operation, source->fd(), &event) == 0) entry.events = events;
  }
  if (next == Next::kFinished) entries_.erase(source.get());
}

}  // namespace rdmad
