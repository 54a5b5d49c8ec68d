#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/actor/reply.h"

namespace rdmad::inline actor {

// Limits the number of calls in flight in the daemon. That in turn bounds the actors' mailboxes and
// waiting lists (BOUNDED), so an admitted call's messages are never refused, and no completion is
// lost.
//
// Each call occupies one or more *places*. A call keeps its places until it is answered, even if
// the caller has hung up, because its work is still queued. No caller can take all the places
// (ALONE). Thread-safe.
class Admission {
 public:
  using Ticket = std::shared_ptr<const void>;

  static constexpr size_t kPlacesOfCaller = 4096;
  static constexpr size_t kSharedPlaces = 32'768;
  // When the shared places run out, another kSharedPlaces remain for callers that hold at most this
  // many. So busy callers cannot lock out a quiet one.
  static constexpr size_t kPlacesOfModestCaller = 8;
  // A request takes `1 + request_bytes / kBytesPerPlace` places.
  static constexpr size_t kBytesPerPlace = 64 * size_t{1024};

  Admission();

  // Takes places until the ticket is destroyed, or returns RESOURCE_EXHAUSTED, naming the limit.
  absl::StatusOr<Ticket> Admit(uint64_t caller, size_t request_bytes);

  // Returns a reply that answers `reply`, and holds the ticket until then.
  template <typename T>
  static Reply<T> Hold(Ticket ticket, Reply<T> reply) {
    return std::move(reply).template From<T>(
        [ticket = std::move(ticket)](T value) { return value; });
  }

 private:
  struct State;

  const std::shared_ptr<State> state_;
};

}  // namespace rdmad::inline actor
