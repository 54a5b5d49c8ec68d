#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/mutex.h"
#include "common/unique_fd.h"

namespace rdmad {

// A thread that drives non-blocking descriptors, and sleeps while they are quiet.
class Poller {
 public:
  // What a source waits for after a step.
  enum class Next : uint8_t { kReadable, kWritable, kEither, kTick, kFinished };

  // A state machine over one descriptor, which stays open for as long as the source lives. It
  // belongs to one poller.
  class Source {
   public:
    virtual ~Source() = default;
    virtual int fd() const = 0;

    // Does what can be done without blocking. Runs on the poller's thread: when the descriptor is
    // ready, after Wake, and at every tick, which is where a source checks its deadlines. After
    // returning kFinished, Step runs again only if Wake is called.
    virtual Next Step() = 0;

   private:
    friend Poller;
    bool woken_ = false;  // Guarded by the poller's mutex.
  };

  // How often every source takes a step, and so the resolution of the sources' deadlines.
  static constexpr absl::Duration kTickInterval = absl::Milliseconds(500);

  static absl::StatusOr<std::unique_ptr<Poller>> Start(const std::string& thread_name);

  ~Poller() { Stop(); }

  // Joins the poller's thread, so it must not be called on that thread. The sources are released
  // when the poller is destroyed.
  void Stop();

  // Schedules a step of `source`, and keeps the source alive until a step returns kFinished.
  // Several calls before that step cause only one step. Thread-safe.
  void Wake(std::shared_ptr<Source> source);

 private:
  struct Entry {
    std::shared_ptr<Source> source;
    uint32_t events = 0;
  };

  Poller(UniqueFd epoll, UniqueFd doorbell);
  void Ring() const;
  void Run();
  void Advance(const std::shared_ptr<Source>& source);

  const UniqueFd epoll_;
  const UniqueFd doorbell_;
  absl::flat_hash_map<const Source*, Entry> entries_;  // Only the thread touches this.
  Mutex mutex_;
  std::vector<std::shared_ptr<Source>> woken_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace rdmad
