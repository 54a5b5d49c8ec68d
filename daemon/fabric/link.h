#pragma once

#include <map>
#include <memory>
#include <vector>

#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/trial.h"

namespace rdmad::fabric {

// This node's way of reading from one life of one peer. It connects when first asked, goes on with
// the other rails or steps down the ladder when one fails, and keeps trying for the best while it
// is in use. Each direction has a link of its own, so two nodes that connect at once do not race.
class Link final : public Actor {
 public:
  Link(const Dependencies& deps, const ActorRef<Link>& self, rpc::Peer peer, LocalPorts ports);
  ~Link() override;

  // Answers at once if there is a route, and otherwise after a search.
  void FindRoute(Reply<Route> reply);

  // As FindRoute, for people: having no rail is an answer too, if the peer answers.
  void Describe(Reply<v1::Route> reply);

  // Ends the rail's reads. A report about a rail that has been replaced is ignored.
  void OnRailFailed(const RailRef& rail, const absl::Status& cause);
  void OnRailsUsed(const std::vector<RailUse>& uses);

  // One of `ports` has been closed or opened anew.
  void OnPortsChanged(LocalPorts ports, const std::string& changed);

 private:
  void Search();
  void StartRound();
  void OnRound(const std::vector<PortPair>& pairs, const Trials::Outcomes& outcomes);
  void EndSearch(const absl::Status& result);
  void OnError(const absl::Status& error) override { EndSearch(error); }
  void SearchAfter(absl::Duration pause);
  void AnswerWaiters(const absl::Status& failure);
  void DropEndedRails();
  const Route& RouteWithoutRails();
  void LogRouteIfChanged();

  const Dependencies& deps_;
  const rpc::Peer peer_;
  LocalPorts ports_;
  Pairing pairing_;
  std::map<PortNames, RailUse> rails_;
  std::optional<Route> route_without_rails_;  // Until something changes.
  std::string logged_reason_;

  bool searching_ = false;
  absl::Status greeted_;  // Whether the peer answered the last search.
  std::unique_ptr<Trials> round_;
  absl::Duration search_interval_;
  absl::Time next_search_ = absl::InfiniteFuture();
  absl::Time last_used_;
  Timer search_timer_;
  std::vector<Reply<Route>> waiters_;
};

}  // namespace rdmad::fabric
