#pragma once

#include <memory>
#include <vector>

#include "daemon/plan/plan.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// For a reader whose holder is gone, when no relay has exactly the plan's pieces. Asks the relays
// which pieces they do have, and makes a new plan from those.
class Replanning final : public Activity {
 public:
  // `lost_ranks` is indexed by rank.
  Replanning(const Dependencies& deps, const FoundVersion& found, plan::PlanRef plan,
             std::vector<bool> lost_ranks, Reply<plan::PlanRef> done);

 private:
  void Download(const rpc::Peer& peer, const wire::PieceLists& lists);
  void OnCallOver();

  const Dependencies& deps_;
  const plan::ManifestRef manifest_;
  const plan::PlanRef plan_;
  const std::vector<bool> lost_ranks_;
  Reply<plan::PlanRef> done_;
  std::vector<plan::DocumentRef> lists_;
  size_t open_calls_ = 0;
};

}  // namespace rdmad::pull
