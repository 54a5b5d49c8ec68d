#pragma once

#include <future>
#include <memory>

#include "common/status.h"
#include "common/units.h"
#include "daemon/actor/mailbox.h"
#include "daemon/actor/reply.h"

namespace rdmad::edge {

// A control thread that takes longer than this over a simple question counts as unhealthy.
inline constexpr absl::Duration kHealthPatience = absl::Seconds(5);

// Sends a message and blocks for its answer. Not for use on the control thread.
template <typename A, typename T>
absl::StatusOr<T> AskActor(const ActorRef<A>& actor, void (A::*method)(Reply<T>)) {
  const auto answer = std::make_shared<std::promise<absl::StatusOr<T>>>();
  auto future = answer->get_future();
  actor.Send(method, Reply<T>([answer](absl::StatusOr<T> result) {
               answer->set_value(std::move(result));
             }));
  if (future.wait_for(absl::ToChronoMilliseconds(kHealthPatience)) == std::future_status::ready)
    return future.get();
  return DeadlineExceeded("the daemon's actors did not answer within %s",
                          FormatSeconds(kHealthPatience));
}

}  // namespace rdmad::edge
