#pragma once

#include <map>
#include <memory>
#include <vector>

#include "daemon/fabric/crossings.h"
#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/trial.h"

namespace rdmad::fabric {

// This node's way of reading from one life of one peer. It connects when first asked, goes on with
// the other rails or steps down the ladder when one fails, and keeps trying for the best while it
// is in use. Each direction has a link of its own, so two nodes that connect at once do not race.
class Link final : public Actor {
 public:
  Link(const Dependencies& deps, const ActorRef<Link>& self, LinkId id, rpc::Peer peer,
       LocalPorts ports);
  ~Link() override;

  // Answers at once if there is a route, and otherwise after a search. `gpu` is the PCI address of
  // the GPU that the bytes are for, if any.
  void FindRoute(const std::string& gpu, Reply<Route> reply);

  // As FindRoute, for people: having no rail is an answer too, if the peer answers.
  void Describe(Reply<v1::Route> reply);

  // Ends the rail's reads. A report about a rail that has been replaced is ignored.
  void OnRailFailed(const RailRef& rail, const absl::Status& cause);
  void OnRailsUsed(const std::vector<RailUse>& uses);

  // Whether a transfer still has one of its rails.
  void IsBusy(Reply<bool> reply);

  // One of `ports` has been closed or opened anew.
  void OnPortsChanged(LocalPorts ports, const std::string& changed);

 private:
  struct Waiter {
    std::string gpu;
    Reply<Route> reply;
  };

  // The rails for one GPU, or for none.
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
  std::optional<Route> route_without_rails_;     // Until something changes.
  std::map<std::string, Selection> selections_;  // By GPU. Likewise.
  std::string logged_reason_;

  bool searching_ = false;
  absl::Status greeted_;  // Whether the peer answered the last search.
  size_t untried_in_round_ = 0;
  absl::Duration search_interval_;
  absl::Time next_search_ = absl::InfiniteFuture();
  absl::Time last_used_;
  Timer search_timer_;
  std::map<PortNames, std::unique_ptr<Trial>> trials_;
  std::set<PortNames> awaited_;  // The trials that a route is held back for, while patience lasts.
  Timer patience_;
  std::vector<Waiter> waiters_;
};

}  // namespace rdmad::fabric
