#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "transports/libfabric/addresses.h"
#include "transports/libfabric/endpoint.h"

namespace rdmad::libfabric {

// A reader's end of a session: see addresses.h.
struct Session {
  enum class State : uint8_t { kNew, kEntered, kGreeting, kReady, kEnded };

  HolderAddress holder;
  State state = State::kNew;
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  absl::Status failure;  // Fails every channel of the session.
  int greetings_answered = 0;
  size_t channels = 0;
  size_t awaited = 0;    // Requests that a channel waits for.
  size_t abandoned = 0;  // Unfinished requests that no channel waits for.
};

// Keeps holders in the reading endpoint's address vector for as long as they have channels. Only
// Dial and Address are thread-safe; the rest is for the progress thread.
class Sessions {
 public:
  // `on_removed` is called when a session that has abandoned requests leaves the address vector.
  Sessions(Endpoint& endpoint, std::function<void(Session&)> on_removed)
      : endpoint_(endpoint), on_removed_(std::move(on_removed)) {}

  // Returns a token for a dial in progress. Hold it from before Address until after Join.
  std::shared_ptr<void> Dial();
  std::string Address() const;

  // Each channel calls Join once, and later Leave.
  std::shared_ptr<Session> Join(const HolderAddress& holder);
  void Leave(const std::shared_ptr<Session>& session);

  // Adds a new session to the address vector. Returns false while an earlier session with the same
  // place still has requests that a channel waits for.
  absl::StatusOr<bool> Enter(const std::shared_ptr<Session>& session);

  // Ends the sessions that have no channel, where that is safe.
  void Sweep();

  // Ends the oldest session that has no channel, but that Sweep keeps for its abandoned requests.
  void EvictOne();

 private:
  struct Ended {
    std::string place;
    SessionNumber number;
  };

  bool IsLatest(const Session& session) const;
  void List(const Session& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndNow(Session& session);
  void End(Session& session);

  Endpoint& endpoint_;
  const std::function<void(Session&)> on_removed_;
  std::map<std::string, std::shared_ptr<Session>> latest_;  // By Endpoint::PlaceOf.

  // Those in the address vector, by place.
  std::map<std::string, std::shared_ptr<Session>> entered_;

  std::vector<std::shared_ptr<Session>> unused_;  // Those with no channel, oldest first.

  // Listed in `ended_`, and waiting for `earlier_dials_` to finish.
  std::vector<std::shared_ptr<Session>> ending_;

  std::weak_ptr<void> earlier_dials_;

  mutable Mutex mutex_;
  std::deque<Ended> ended_ ABSL_GUARDED_BY(mutex_);

  // The token of the dials begun after `earlier_dials_`.
  std::weak_ptr<void> dials_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::libfabric
