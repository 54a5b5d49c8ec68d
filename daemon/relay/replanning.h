#pragma once

#include <memory>
#include <vector>

#include "daemon/planner/plan.h"
#include "daemon/transfer/version_search.h"

namespace rdmad {

// For a reader whose holder is gone, and whose pieces no peer has as they are: asks the relays
// what they do have, and makes a plan from that.
class Replanning final : public Activity {
 public:
  // `lost_ranks` is indexed by rank.
  Replanning(const NodeContext& context, const FoundVersion& found, PlanRef plan,
             std::vector<bool> lost_ranks, Reply<PlanRef> done);

 private:
  void Download(const Peer& peer, const wire::PieceLists& lists);
  void OnCallOver();

  const NodeContext& context_;
  const ManifestRef manifest_;
  const PlanRef plan_;
  const std::vector<bool> lost_ranks_;
  Reply<PlanRef> done_;
  std::vector<DocumentRef> lists_;
  size_t open_calls_ = 0;
};

}  // namespace rdmad
