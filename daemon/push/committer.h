#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/actor/wall_clock.h"
#include "daemon/catalog/model_record.h"
#include "daemon/plan/manifest.h"
#include "daemon/rpc/peer.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::catalog {
class Catalog;
}  // namespace rdmad::catalog

namespace rdmad::plan {
class Planner;
}  // namespace rdmad::plan

namespace rdmad::push {

// A sealed part for every rank of one attempt.
struct CompleteVersion {
  struct Rank {
    std::shared_ptr<const wire::SealedPart> part;
    rpc::Peer holder;
  };

  ModelKey model;
  std::vector<Rank> ranks;
  absl::Time deadline;
  std::string own_address;  // As listed in the catalog.
};

// Runs on the node that holds rank 0. Checks that a version's parts cover every tensor and that
// their replicas agree, and then records the commit. A model's versions are committed in the order
// of the calls.
class Committer final : public Actor {
 public:
  struct Dependencies {
    ActorRef<Committer> committer;
    ActorRef<catalog::Catalog> catalog;
    ActorRef<plan::Planner> planner;

    rpc::PeerCaller peers;
    WallClock clock;

    bool persist = false;
  };

  explicit Committer(const Dependencies& deps);
  ~Committer() override;

  // Keeps trying until Finish. OK means that the attempt now has an outcome in the catalog, and
  // INVALID_ARGUMENT that the parts can never commit.
  void Commit(CompleteVersion version, Reply<void> reply);

  // Call once the version whose rank 0 is `first_part` has committed or aborted.
  void Finish(const ModelKey& model, uint64_t first_part);

 private:
  class Job;

  const Dependencies deps_;
  std::map<ModelKey, std::deque<std::unique_ptr<Job>>> queues_;

  // The last manifest that passed CheckMayCommit. A training loop has the same one at every step.
  std::weak_ptr<const plan::Manifest> passed_;
};

}  // namespace rdmad::push
