#include "daemon/fabric/link.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/fabric/reports.h"
#include "daemon/gpu/gpus.h"

namespace rdmad::fabric {
namespace {

// A route that could be better is searched again, with exponential back-off between these bounds.
constexpr absl::Duration kFirstSearchInterval = absl::Seconds(5);
constexpr absl::Duration kLongestSearchInterval = absl::Minutes(1);
// A link that has not been used for this long stops searching in the background.
constexpr absl::Duration kIdleTime = absl::Minutes(10);

// How long a route waits for more trials after one passes. Pairs that work pass within milliseconds
// of each other, while pairs that do not work take seconds to fail.
constexpr absl::Duration kPatience = absl::Milliseconds(500);

PortNames NamesOf(const Rail& rail) { return {rail.port->info().name, rail.holder_port}; }

}  // namespace

Link::Link(const Dependencies& deps, const ActorRef<Link>& self, LinkId id, rpc::Peer peer,
           LocalPorts ports)
    : Actor(self),
      deps_(deps),
      id_(id),
      peer_(std::move(peer)),
      ports_(std::move(ports)),
      search_interval_(kFirstSearchInterval) {}

Link::~Link() {
  for (const auto& [names, use] : rails_)
    use.rail->channel->Abort(Unavailable("the link was closed"));
}

void Link::FindRoute(const std::string& gpu, Reply<Route> reply) {
  last_used_ = Now();
  std::erase_if(waiters_, [](const Waiter& waiter) { return waiter.reply.abandoned(); });
  waiters_.push_back({gpu, std::move(reply)});
  AnswerIfSettled();
  if (rails_.empty() || Now() >= next_search_) Search();
}

void Link::Describe(Reply<v1::Route> reply) {
  auto on_found = [this, reply = std::move(reply)](const absl::StatusOr<Route>& found) mutable {
    if (!found.ok() && rails_.empty() && !greeted_.ok()) return reply(greeted_);
    v1::Route route = DescribeRoute(peer_.node, pairing_, rails_);
    for (const PortPair* pair : crossings_.Rails()) {
      *route.add_rails() = DescribePair(*pair, &rails_.at(pair->names()));
    }
    reply(std::move(route));
  };
  FindRoute({}, Then<Route>(std::move(on_found)));
}

void Link::IsBusy(Reply<bool> reply) {
  const auto is_lent = [](const auto& entry) { return entry.second.rail.use_count() > 1; };
  reply(!waiters_.empty() || std::ranges::any_of(rails_, is_lent));
}

void Link::OnRailFailed(const RailRef& rail, const absl::Status& cause) {
  // Abort with the finding's error, so that the aborted reads are not mistaken for bad checksums or
  // a missing version.
  Finding finding = Finding::Of(cause);
  rail->channel->Abort(finding.ToError());
  const auto found = rails_.find(NamesOf(*rail));
  if (found == rails_.end() || found->second.rail != rail) return;
  finding.message = absl::StrFormat("%s (%s from the peer's %s)", finding.message,
                                    found->first.first, found->first.second);
  LogWarning("a rail from node %s failed: %s", Quote(peer_.node), finding.ToString());
  // A reopened port has passed its self-test again, so its earlier failures are forgotten.
  const bool is_new = finding.problem == Problem::kDeviceEvent;
  if (crossings_.IsRail(found->first)) {
    is_new ? crossings_.Forget(found->first) : crossings_.OnFailed(found->first, Now());
  } else if (is_new) {
    pairing_.Forget(found->first);
    Await(found->first);
  } else {
    pairing_.OnFailed(found->first, std::move(finding), Now());
  }
  DropEndedRails();
  search_interval_ = kFirstSearchInterval;
  SearchAfter(is_new ? absl::ZeroDuration() : search_interval_);
}

void Link::OnRailsUsed(const std::vector<RailUse>& uses) {
  for (const RailUse& use : uses) {
    const auto found = rails_.find(NamesOf(*use.rail));
    if (found == rails_.end() || found->second.rail != use.rail) continue;
    found->second.bytes += use.bytes;
    if (use.bytes_per_second > 0) found->second.bytes_per_second = use.bytes_per_second;
  }
}

void Link::OnPortsChanged(LocalPorts ports, const std::string& changed) {
  for (const auto& [names, use] : rails_) {
    if (names.first == changed) use.rail->channel->Abort(Unavailable("%s was closed", changed));
  }
  ports_ = std::move(ports);
  pairing_.Forget(changed);
  crossings_.Forget(changed);
  pairing_.BeginSearch(ToWire(ports_), pairing_.theirs());
  DropEndedRails();
  search_interval_ = kFirstSearchInterval;
  SearchAfter(absl::ZeroDuration());
}

void Link::Search() {
  if (std::exchange(searching_, true)) return;
  next_search_ = absl::InfiniteFuture();
  wire::Request hello;
  hello.mutable_hello();
  deps_.peers.Call(peer_, std::move(hello),
                   IfOk<wire::Response>([this](const wire::Response& response) {
                     pairing_.BeginSearch(ToWire(ports_), response.ports());
                     DropEndedRails();
                     StartRound();
                   }));
}

void Link::StartRound() {
  const std::vector<PortPair> pairs = pairing_.NextRound(Now());
  if (pairs.empty()) return EndSearch(absl::OkStatus());
  for (const PortPair& pair : pairs) {
    // A peer keeps one connection for each pair, so adopt an existing crossing instead of
    // connecting again.
    if (crossings_.IsRail(pair.names())) {
      pairing_.OnPassed(pair);
    } else if (!trials_.contains(pair.names())) {
      ++untried_in_round_;
      Try(pair, Purpose::kSearch, /*is_awaited=*/rails_.empty());
    }
  }
  DropEndedRails();
  if (untried_in_round_ == 0) StartRound();
}

void Link::StartCrossings() {
  for (const Waiter& waiter : waiters_) {
    absl::Time& due = selections_[waiter.gpu].crossings_due;
    if (Now() < due) continue;
    due = Now() + kFirstSearchInterval;
    const std::vector<std::string> ours = deps_.gpus->proximity().PortsBeside(waiter.gpu);
    if (ours.empty()) continue;
    for (const PortPair& pair : crossings_.NextRound(pairing_, ours, Now())) {
      if (trials_.contains(pair.names())) {
        crossings_.OnFailed(pair.names(), Now());  // The search is already trying this pair.
      } else {
        Try(pair, Purpose::kCrossing, /*is_awaited=*/crossings_.IsLikely(pair.names()));
      }
    }
  }
}

void Link::Try(const PortPair& pair, Purpose purpose, bool is_awaited) {
  trials_[pair.names()] =
      std::make_unique<Trial>(mailbox(), Trial::WithPeer(deps_, peer_, ports_, pair, id_),
                              Then<RailUse>(std::bind_front(&Link::OnTried, this, pair, purpose)));
  if (is_awaited) Await(pair.names());
}

void Link::Await(const PortNames& pair) {
  awaited_.insert(pair);
  RenewPatience();
}

void Link::OnTried(const PortPair& pair, Purpose purpose, const absl::StatusOr<RailUse>& outcome) {
  trials_.erase(pair.names());
  awaited_.erase(pair.names());
  if (outcome.ok() && std::ranges::count(ports_, outcome->rail->port, &LocalPort::port) > 0) {
    purpose == Purpose::kSearch ? pairing_.OnPassed(pair) : crossings_.OnPassed(pair);
    rails_[pair.names()] = *outcome;
    deps_.fabric.Send(&Fabric::OnPortProved, pair.ours.name());
    RenewPatience();
  } else if (purpose == Purpose::kCrossing) {
    crossings_.OnFailed(pair.names(), Now());
  } else if (!outcome.ok()) {
    pairing_.OnFailed(pair.names(), Finding::Of(WithContext(outcome.status(), pair.Describe())),
                      Now());
  }
  DropEndedRails();
  AnswerIfSettled();
  if (purpose == Purpose::kSearch && --untried_in_round_ == 0) StartRound();
}

void Link::RenewPatience() {
  patience_ = After(kPatience, [this] {
    if (rails_.empty()) return;  // The timer restarts when a trial passes.
    awaited_.clear();
    AnswerIfSettled();
  });
}

void Link::AnswerIfSettled() {
  if (rails_.empty() || !awaited_.empty()) return;
  StartCrossings();
  if (awaited_.empty()) AnswerWaiters(absl::OkStatus());
}

void Link::EndSearch(const absl::Status& result) {
  searching_ = false;
  greeted_ = result;
  if (rails_.empty()) {
    AnswerWaiters(result.ok() ? ExplainNoRoute(peer_.node, pairing_) : result);
  } else {
    LogRouteIfChanged();
  }
  if (!result.ok() || pairing_.CouldBeBetter()) {
    SearchAfter(search_interval_);
    search_interval_ = std::min(2 * search_interval_, kLongestSearchInterval);
  }
}

void Link::SearchAfter(absl::Duration pause) {
  next_search_ = Now() + pause;
  search_timer_ = At(next_search_, [this] {
    if (Now() - last_used_ < kIdleTime) Search();
  });
}

void Link::AnswerWaiters(const absl::Status& failure) {
  for (auto& [gpu, reply] : std::exchange(waiters_, {})) {
    if (rails_.empty()) {
      reply(failure);
      continue;
    }
    Route route = RouteWithoutRails();
    for (const RailUse* use : RailsFor(gpu)) route.rails.push_back(*use);
    reply(std::move(route));
  }
}

const std::vector<const RailUse*>& Link::RailsFor(const std::string& gpu) {
  std::vector<const RailUse*>& rails = selections_[gpu].rails;
  if (!rails.empty()) return rails;
  for (const PortPair* pair : pairing_.BestRails()) rails.push_back(&rails_.at(pair->names()));
  const std::vector<std::string> beside = deps_.gpus->proximity().PortsBeside(gpu);
  for (const PortPair* pair : crossings_.Rails()) {
    if (std::ranges::count(beside, pair->ours.name()) > 0)
      rails.push_back(&rails_.at(pair->names()));
  }
  return rails;
}

void Link::DropEndedRails() {
  crossings_.Prune(pairing_);
  std::erase_if(rails_, [this](const auto& entry) {
    return !pairing_.IsRail(entry.first) && !crossings_.IsRail(entry.first);
  });
  route_without_rails_.reset();
  selections_.clear();
}

const Route& Link::RouteWithoutRails() {
  if (!route_without_rails_) {
    v1::Route description = DescribeRoute(peer_.node, pairing_, rails_);
    description.clear_rails();
    description.clear_findings();
    route_without_rails_ = {.description = std::move(description),
                            .address = peer_.address,
                            .fallback_codes = ListFallbackCodes(peer_.node, pairing_)};
  }
  return *route_without_rails_;
}

void Link::LogRouteIfChanged() {
  const v1::Route route = DescribeRoute(peer_.node, pairing_, rails_);
  if (std::exchange(logged_reason_, route.reason()) == route.reason()) return;
  Log(route.fallback_cause().empty() ? LogLevel::kInfo : LogLevel::kWarning,
      absl::StrFormat("route from node %s: %s", Quote(peer_.node), route.reason()));
  for (const v1::Finding& finding : route.findings()) {
    if (finding.severity() != "error") continue;
    LogInfo("route from node %s: %s [%s]", Quote(peer_.node), finding.message(), finding.code());
  }
}

}  // namespace rdmad::fabric
