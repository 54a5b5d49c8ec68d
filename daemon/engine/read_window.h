#pragma once

#include <deque>
#include <map>

#include "daemon/actor/actor.h"

namespace rdmad::engine {

// Bounds the pieces that a node is reading and checking at once. More would move no faster, and
// would only queue in NICs and workers, where a piece that is passing down a line of relays would
// wait behind them at every hop. Here it goes first.
class ReadWindow final : public Activity {
 public:
  enum class Pass : uint64_t {};

  using Activity::Activity;

  // Returns nothing if the window is full.
  std::optional<Pass> TryEnter();
  void Wait(bool urgent, Reply<Pass> reply);

  // A pass also lapses soon by itself, so a peer that stalls holds up no other (ALONE).
  void Leave(Pass pass);

 private:
  void Serve();

  std::map<Pass, absl::Time> lapse_times_;
  uint64_t passes_given_ = 0;
  std::deque<Reply<Pass>> urgent_;
  std::deque<Reply<Pass>> others_;
  std::optional<Timer> timer_;
};

}  // namespace rdmad::engine
