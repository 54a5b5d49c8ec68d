#include "daemon/fabric/link.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/fabric/reports.h"

namespace rdmad::fabric {
namespace {

// A route that could be better is searched again, ever more rarely while that finds nothing.
constexpr absl::Duration kFirstSearchInterval = absl::Seconds(5);
constexpr absl::Duration kLongestSearchInterval = absl::Minutes(1);
constexpr absl::Duration kIdleTime = absl::Minutes(10);

PortNames NamesOf(const Rail& rail) { return {rail.port->info().name, rail.holder_port}; }

}  // namespace

Link::Link(const Dependencies& deps, const ActorRef<Link>& self, rpc::Peer peer, LocalPorts ports)
    : Actor(self),
      deps_(deps),
      peer_(std::move(peer)),
      ports_(std::move(ports)),
      search_interval_(kFirstSearchInterval) {}

Link::~Link() {
  for (const auto& [names, use] : rails_)
    use.rail->channel->Abort(Unavailable("the link was closed"));
}

void Link::FindRoute(Reply<Route> reply) {
  last_used_ = Now();
  Enlist(waiters_, std::move(reply));
  if (!rails_.empty()) AnswerWaiters(absl::OkStatus());
  if (rails_.empty() || Now() >= next_search_) Search();
}

void Link::Describe(Reply<v1::Route> reply) {
  FindRoute(
      Then<Route>([this, reply = std::move(reply)](const absl::StatusOr<Route>& found) mutable {
        if (!found.ok() && rails_.empty() && !greeted_.ok()) return reply(greeted_);
        reply(DescribeRoute(peer_.node, pairing_, rails_));
      }));
}

void Link::OnRailFailed(const RailRef& rail, const absl::Status& cause) {
  // The reads that this aborts must not be taken for bad checksums, or for a version that is gone.
  Finding finding = Finding::Of(cause);
  rail->channel->Abort(finding.ToError());
  const auto found = rails_.find(NamesOf(*rail));
  if (found == rails_.end() || found->second.rail != rail) return;
  finding.message = absl::StrFormat("%s (%s from the peer's %s)", finding.message,
                                    found->first.first, found->first.second);
  LogWarning("a rail from node %s failed: %s", Quote(peer_.node), finding.ToString());
  pairing_.OnFailed(found->first, std::move(finding), Now());
  DropEndedRails();
  SearchAfter(search_interval_ = kFirstSearchInterval);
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
  std::vector<Trial::Spec> specs;
  specs.reserve(pairs.size());
  for (const PortPair& pair : pairs) {
    specs.push_back(Trial::WithPeer(deps_, peer_, ports_, pair, /*temporary=*/false));
  }
  round_ = std::make_unique<Trials>(
      mailbox(), std::move(specs), pairs.size(),
      IfOk<Trials::Outcomes>(std::bind_front(&Link::OnRound, this, pairs)));
}

void Link::OnRound(const std::vector<PortPair>& pairs, const Trials::Outcomes& outcomes) {
  for (size_t i = 0; i < pairs.size(); ++i) {
    const PortPair& pair = pairs[i];
    if (!outcomes[i].ok()) {
      pairing_.OnFailed(pair.names(),
                        Finding::Of(WithContext(outcomes[i].status(), pair.Describe())), Now());
    } else if (std::ranges::count(ports_, outcomes[i]->rail->port, &LocalPort::port) > 0) {
      pairing_.OnPassed(pair);
      rails_[pair.names()] = *outcomes[i];
      deps_.fabric.Send(&Fabric::OnPortProved, pair.ours.name());
    }
  }
  DropEndedRails();
  if (!rails_.empty()) AnswerWaiters(absl::OkStatus());  // The rest may take seconds.
  StartRound();
}

void Link::EndSearch(const absl::Status& result) {
  searching_ = false;
  greeted_ = result;
  round_.reset();
  if (!rails_.empty()) LogRouteIfChanged();
  AnswerWaiters(result.ok() && rails_.empty() ? ExplainNoRoute(peer_.node, pairing_) : result);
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
  for (Reply<Route>& waiter : std::exchange(waiters_, {})) {
    if (rails_.empty()) {
      waiter(failure);
      continue;
    }
    Route route = RouteWithoutRails();
    for (const PortPair* pair : pairing_.BestRails()) {
      route.rails.push_back(rails_.at(pair->names()));
    }
    waiter(std::move(route));
  }
}

void Link::DropEndedRails() {
  std::erase_if(rails_, [this](const auto& entry) { return !pairing_.IsRail(entry.first); });
  route_without_rails_.reset();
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
