#pragma once

#include <utility>

#include "daemon/actor/actor.h"

namespace rdmad::inline actor {

// A client's call that waits a while for news, and is otherwise told how things stand.
template <typename Response>
class LongPoll {
 public:
  // `describe` gives the answer as of now.
  LongPoll(const Activity& owner, absl::AnyInvocable<Response()> describe)
      : owner_(owner), describe_(std::move(describe)) {}

  // An earlier call that still waits is answered first.
  void Park(absl::Duration wait, Reply<Response> reply) {
    Answer();
    reply_ = std::move(reply);
    timer_ = owner_.After(wait, [this] { Answer(); });
  }

  bool waiting() const { return reply_.pending() && !reply_.abandoned(); }

  // Returns whether anyone was there to hear it.
  bool Answer() {
    if (!waiting()) return false;
    Take()(describe_());
    return true;
  }

  // For an answer that the owner gives in some other way.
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
