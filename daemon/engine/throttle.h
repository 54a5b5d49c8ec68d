#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include "daemon/actor/actor.h"
#include "daemon/base/model_key.h"
#include "daemon/engine/tuning.h"

namespace rdmad::engine {

// Holds one direction of a node's traffic to --rate-limit, and shares that equally among the
// models that want it.
class Throttle final : public Activity {
 public:
  // A rate of zero is no limit.
  Throttle(std::shared_ptr<Mailbox> owner, double bytes_per_second)
      : Activity(std::move(owner)), bytes_per_second_(bytes_per_second) {}

  bool limits() const { return bytes_per_second_ > 0; }

  // Answers when that many bytes may move. A reply that is abandoned by then costs nothing.
  void Take(const ModelKey& model, uint64_t size_bytes, Reply<void> reply);
  // How many bytes to ask for in one Take.
  uint64_t turn_bytes() const {
    return 1 + static_cast<uint64_t>(bytes_per_second_ * absl::ToDoubleSeconds(kThrottleTurn));
  }

 private:
  struct Flow {
    uint64_t served_bytes = 0;
    std::deque<std::pair<uint64_t, Reply<void>>> waiting;
  };

  void Serve();

  const double bytes_per_second_;
  std::map<ModelKey, Flow> flows_;
  uint64_t least_served_bytes_ = 0;  // Where a new flow starts, so that idling earns no credit.
  absl::Time free_at_ = absl::InfinitePast();
  Timer timer_;
};

}  // namespace rdmad::engine
