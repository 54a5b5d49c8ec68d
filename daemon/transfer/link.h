#pragma once

#include <memory>
#include <vector>

#include "daemon/transfer/rail_search.h"

namespace rdmad {

// This node's way of reading from one life of one peer. It connects when first asked, steps down
// the ladder when a rail fails, and climbs back while it is in use. Each direction has a link of
// its own, so two nodes that connect at once do not race.
class Link final : public Actor {
 public:
  Link(const NodeContext& context, const ActorRef<Link>& self, Peer peer, LocalPorts ports);
  ~Link() override;

  void FindRail(Reply<RailRef> reply);

  // Ends the rail's reads. A report about a rail that has been replaced is ignored.
  void OnRailFailed(const RailRef& rail, const absl::Status& cause);

 private:
  void Search();
  void OnSearched(const absl::StatusOr<RailRef>& found);
  bool CouldBeBetter() const;

  const NodeContext& context_;
  const Peer peer_;
  const LocalPorts ports_;
  Setbacks setbacks_;
  RailRef rail_;
  std::unique_ptr<RailSearch> search_;
  absl::Time searched_at_;
  std::vector<Reply<RailRef>> waiters_;
};

}  // namespace rdmad
