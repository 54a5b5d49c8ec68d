#pragma once

#include <map>
#include <memory>
#include <vector>

#include "daemon/fabric/crossings.h"
#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/trial.h"

namespace rdmad::fabric {

// The rails over which this node reads from one incarnation of one peer. A link connects when it is
// first asked for a route. When a rail fails, it carries on with the other rails or falls back to
// the next transport, and keeps retrying the best rails while it is in use. Each direction has its
// own link, so two nodes that connect to each other at once do not race.
class Link final : public Actor {
 public:
  Link(const Dependencies& deps, const ActorRef<Link>& self, LinkId id, rpc::Peer peer,
       LocalPorts ports);
  ~Link() override;

  // Answers at once if there is a route, and otherwise after a search. `gpu` is the PCI address of
  // the GPU that the bytes are for, if any.
  void FindRoute(const std::string& gpu, Reply<Route> reply);

  // As FindRoute, for reports. If the peer answers, having no rail is a result and not an error.
  void Describe(Reply<v1::Route> reply);

  // Ends the rail's reads. A report about a rail that has been replaced is ignored.
  void OnRailFailed(const RailRef& rail, const absl::Status& cause);
  void OnRailsUsed(const std::vector<RailUse>& uses);

  // Whether a transfer still holds one of the link's rails.
  void IsBusy(Reply<bool> reply);

  // The port named `changed` has been closed or reopened.
  void OnPortsChanged(LocalPorts ports, const std::string& changed);

 private:
  struct Waiter {
    std::string gpu;
    Reply<Route> reply;
  };

  // The rails for one GPU, or for host memory.
  struct Selection {
    std::vector<const RailUse*> rails;  // In `rails_`.
    absl::Time crossings_due = absl::InfinitePast();
  };

  // What a trial is for.
  enum class Purpose : uint8_t { kSearch, kCrossing };

  void Search();
  void StartRound();
  void StartCrossings();
  void Try(const PortPair& pair, Purpose purpose, bool is_awaited);
  void OnTried(const PortPair& pair, Purpose purpose, const absl::StatusOr<RailUse>& outcome);
  void Await(const PortNames& pair);
  void RenewPatience();
  void AnswerIfSettled();
  void EndSearch(const absl::Status& result);
  void OnError(const absl::Status& error) override { EndSearch(error); }
  void SearchAfter(absl::Duration pause);
  void AnswerWaiters(const absl::Status& failure);
  void DropEndedRails();
  const std::vector<const RailUse*>& RailsFor(const std::string& gpu);
  const Route& RouteWithoutRails();
  void LogRouteIfChanged();

  const Dependencies& deps_;
  const LinkId id_;
  const rpc::Peer peer_;
  LocalPorts ports_;
  Pairing pairing_;
  Crossings crossings_;
  std::map<PortNames, RailUse> rails_;
  std::optional<Route> route_without_rails_;     // A cache, cleared on any change.
  std::map<std::string, Selection> selections_;  // By GPU. Also a cache.
  std::string logged_reason_;

  bool searching_ = false;
  absl::Status greeted_;  // Whether the peer answered the last search.
  size_t untried_in_round_ = 0;
  absl::Duration search_interval_;
  absl::Time next_search_ = absl::InfiniteFuture();
  absl::Time last_used_;
  Timer search_timer_;
  std::map<PortNames, std::unique_ptr<Trial>> trials_;
  std::set<PortNames> awaited_;  // The trials that waiters are held for, until `patience_` expires.
  Timer patience_;
  std::vector<Waiter> waiters_;
};

}  // namespace rdmad::fabric
