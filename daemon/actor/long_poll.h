#pragma once

#include <utility>

#include "daemon/actor/actor.h"

namespace rdmad::inline actor {

// A client's call that waits for a change. If none comes in time, the call is answered with the
// current state.
template <typename Response>
class LongPoll {
 public:
  // `describe` builds the response from the current state.
  LongPoll(const Activity& owner, absl::AnyInvocable<Response()> describe)
      : owner_(owner), describe_(std::move(describe)) {}

  // Holds `reply` for at most `wait`. An earlier call that is still waiting is answered first.
  void Park(absl::Duration wait, Reply<Response> reply) {
    Answer();
    reply_ = std::move(reply);
    timer_ = owner_.After(wait, [this] { Answer(); });
  }

  bool waiting() const { return reply_.pending() && !reply_.abandoned(); }

  // Answers the waiting call. Returns false if there is none.
  bool Answer() {
    if (!waiting()) return false;
    Take()(describe_());
    return true;
  }

  // Hands over the waiting call, for the owner to answer in some other way.
  Reply<Response> Take() {
    timer_.Cancel();
    return std::exchange(reply_, {});
  }

 private:
  const Activity& owner_;
  absl::AnyInvocable<Response()> describe_;
  Reply<Response> reply_;
  Timer timer_;
};

}  // namespace rdmad::inline actor
