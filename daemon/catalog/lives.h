#pragma once

// A *life* is one launch of a trainer, with all its ranks (CURRENT). The model's record says what
// each life has done, and the nodes' rosters say who is connected to it now. docs/runs.md has the
// rules.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/catalog/view.h"

namespace rdmad::catalog {

// Whether the life is a training *loop*: it has committed more than once, or a rank has died. Any
// other life, and any publisher's, is a one-off *publication*.
bool IsLoop(const wire::Life& life);

// Answers questions about one view, which must outlive it.
class Lives {
 public:
  struct Trainer {
    const std::string& node;
    const wire::Roster::Trainer& entry;
  };

  explicit Lives(const ModelView& view) : view_(view) {}

  // Includes the deaths and first readers that rosters report but the record does not have yet.
  std::optional<wire::Life> Find(uint64_t id) const;
  // As Find, for every life, oldest first.
  std::vector<wire::Life> List() const;

  // The life's ranks that are connected, or resting between pushes.
  std::vector<Trainer> TrainersOf(const wire::Life& life) const;

  // Whether the life may push again. A life that has lost a rank may not, even if other ranks are
  // still connected.
  bool IsAlive(const wire::Life& life) const;

  // Whether the version belongs to a training loop that has ended, and whose readers have gone too.
  // A reader that comes now belongs to the next job, and must not get this version. A persisted
  // version is meant to outlive its job, and is never over.
  bool IsOver(const wire::Version& version) const;

  // "pid 4242 on node 'a', of user 'ann' (uid 1000)"
  std::string DescribeOwner(const wire::Life& life) const;

 private:
  template <typename Predicate>
  bool AnyRoster(const RostersByNode& rosters, Predicate test) const;

  const ModelView& view_;
};

}  // namespace rdmad::catalog
