#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/actor/reply.h"

namespace rdmad::inline actor {

// Bounds the calls that are inside the daemon, and so the actors' mailboxes and the lists in which
// calls wait (BOUNDED). No message is refused once its call is in, so no completion is ever lost.
//
// A call keeps its place until it is answered, even if its caller has hung up, because its work is
// still queued. No caller can take the places of the others (ALONE). Thread-safe.
class Admission {
 public:
  using Ticket = std::shared_ptr<const void>;

  static constexpr size_t kPlacesOfCaller = 4096;
  static constexpr size_t kSharedPlaces = 32'768;
  // When the shared places are taken, as many again are left for callers that have at most this
  // few.
  static constexpr size_t kPlacesOfModestCaller = 8;
  // A request takes one place, and one more for each this many bytes.
  static constexpr size_t kBytesPerPlace = 64 * size_t{1024};

  Admission();

  // The places are free again when the ticket is gone. RESOURCE_EXHAUSTED names the limit.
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
