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
    // ready, after Wake, and at every tick, which is where a source checks its deadlines. Only
    // Wake has a finished source take another.
    virtual Next Step() = 0;

   private:
    friend Poller;
    bool woken_ = false;  // Under the poller's mutex.
  };

  static constexpr absl::Duration kTickInterval = absl::Milliseconds(500);

  static absl::StatusOr<std::unique_ptr<Poller>> Start(const std::string& thread_name);

  ~Poller() { Stop(); }

  // Ends the thread, and so must not run on it. Sources are released with the poller.
  void Stop();

  // Has `source` take a step soon, and keeps it until a step returns kFinished. Calls that
  // come before that step share it. Thread-safe.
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
