#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "daemon/base/model_key.h"
#include "daemon/plan/arrangement.h"

namespace rdmad::parts {

// The pieces that readers have recently asked of one rank of a model, while the rank's layout stays
// the same. A reader describes a piece once, and afterwards names it by its ID. The rank's next
// snapshots are arranged for these pieces. Thread-safe.
class Demand {
 public:
  explicit Demand(plan::PartIndexRef part) : part_(std::move(part)) {}

  // Returns the piece, and counts it as asked for. Returns null if the reader must describe it.
  std::shared_ptr<const plan::Piece> Find(Fingerprint id);

  // Remembers the new pieces, if there is room (BOUNDED). LocatePiece must have validated them.
  void Add(std::vector<plan::Piece> pieces);

  // Call for each push. Forgets the pieces that readers have stopped asking for, and returns the
  // cached arrangement of the rest, which may be null. Returns nothing if the caller must call
  // Arrange.
  std::optional<plan::ArrangementRef> BeginStep();

  // Computes and caches the arrangement. Blocks.
  plan::ArrangementRef Arrange(const plan::Workspace& workspace);

 private:
  // Pieces that one reader described together.
  struct Group {
    plan::PieceList pieces;
    std::vector<uint64_t> last_asked;  // For each piece, the last step that asked.
    uint64_t memory_bytes = 0;
  };
  struct Place {
    Group* group;
    size_t index;
  };

  bool IsStale(const Group& group) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<plan::PieceList> ListGroups() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const plan::PartIndexRef part_;

  Mutex mutex_;
  std::list<Group> groups_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  absl::flat_hash_map<Fingerprint, Place> places_ ABSL_GUARDED_BY(mutex_);
  uint64_t memory_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t step_ ABSL_GUARDED_BY(mutex_) = 0;  // Counts only steps in which some reader asked.
  bool asked_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<plan::PieceList> arranged_for_ ABSL_GUARDED_BY(mutex_);
  plan::ArrangementRef arrangement_ ABSL_GUARDED_BY(mutex_);
};

// A node's Demands. Each lasts as long as some push or part refers to it.
class Demands {
 public:
  std::shared_ptr<Demand> Find(const ModelKey& model, const plan::PartIndexRef& part);

 private:
  std::map<std::tuple<ModelKey, int, plan::ContentId>, std::weak_ptr<Demand>> demands_;
  size_t sweep_at_ = 0;
};

}  // namespace rdmad::parts
