#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "daemon/actor/actor.h"
#include "daemon/engine/piece_table.h"

namespace rdmad::pull {

// How an attempt ended. By then, none of its reads is still writing to a piece (PINNED).
struct Outcome {
  enum class Kind : uint8_t {
    kOver,           // It has brought all that it could, or it was stopped.
    kFailed,         // Another attempt, by the best remaining route, may do better.
    kSourceGone,     // The source no longer has the pieces, or never had them.
    kSourceDamaged,  // The source's bytes are not what the trainer hashed. No rail is at fault.
  };

  Kind kind = Kind::kOver;
  absl::Status why;  // For messages only. Decisions go by `kind`.
  bool dropped_rail = false;
  std::vector<engine::StagedPiece*> arrived;
};

// One try at bringing some pieces by one route: from a peer, or from the store.
class Attempt : public Activity {
 public:
  using Activity::Activity;

  // Starts no more reads. The attempt ends once the reads under way have ended.
  virtual void Stop() = 0;

  // After Stop: fails the rails whose reads do not end soon.
  virtual void Hurry() {}

  // What is holding it up, if anything.
  virtual std::string DescribeTrouble() const = 0;
};

}  // namespace rdmad::pull
