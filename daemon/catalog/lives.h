#pragma once

// The lives of a model's trainers (CURRENT). The model's record says what each life has done, and
// the nodes' rosters say who is connected to it now. docs/runs.md defines the words.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/catalog/view.h"

namespace rdmad::catalog {

// Whether it has pushed more than once, or died. Anything else is a publication.
bool IsLoop(const wire::Life& life);

// Answers questions about one view, which must outlive it.
class Lives {
 public:
  struct Trainer {
    const std::string& node;
    const wire::Roster::Trainer& entry;
  };

  explicit Lives(const ModelView& view) : view_(view) {}

  // These two add the news that the record does not have yet. The list is oldest first.
  std::optional<wire::Life> Find(uint64_t id) const;
  std::vector<wire::Life> List() const;

  // Its ranks that are connected, or resting.
  std::vector<Trainer> TrainersOf(const wire::Life& life) const;

  // Whether it may push again. One that has lost a rank may not, whoever else is still connected.
  bool IsAlive(const wire::Life& life) const;

  // Whether it is of a loop that has gone, with its readers, so that a reader who comes now belongs
  // to the next job. What is persisted is meant to outlive its job, and is never over.
  bool IsOver(const wire::Version& version) const;

  // "pid 4242 on node 'a', of user 'ann' (uid 1000)"
  std::string DescribeOwner(const wire::Life& life) const;

 private:
  template <typename Predicate>
  bool AnyRoster(const RostersByNode& rosters, Predicate test) const;

  const ModelView& view_;
};

}  // namespace rdmad::catalog
