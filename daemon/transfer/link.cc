#include "daemon/transfer/link.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/log.h"

namespace rdmad {
namespace {

constexpr absl::Duration kUpgradeInterval = absl::Seconds(30);

}  // namespace

Link::Link(const NodeContext& context, const ActorRef<Link>& self, Peer peer, LocalPorts ports)
    : Actor(self), context_(context), peer_(std::move(peer)), ports_(std::move(ports)) {}

Link::~Link() {
  if (rail_ != nullptr) rail_->channel->Abort(Unavailable("the link was closed"));
}

void Link::FindRail(Reply<RailRef> reply) {
  if (rail_ == nullptr) {
    waiters_.push_back(std::move(reply));
  } else {
    reply(rail_);
  }
  if (search_ != nullptr) return;
  if (rail_ == nullptr || (CouldBeBetter() && Now() - searched_at_ >= kUpgradeInterval)) Search();
}

void Link::OnRailFailed(const RailRef& rail, const absl::Status& cause) {
  rail->channel->Abort(cause);
  if (rail != rail_) return;
  LogWarning("%s to node %s failed: %s", rail->transport, Quote(peer_.node), cause.message());
  setbacks_.Record({rail->port->info().name, rail->holder_port}, cause, Now());
  rail_.reset();
  ForgetCallbacks();  // A search for something better is now too narrow.
  search_.reset();
}

void Link::Search() {
  search_ = std::make_unique<RailSearch>(
      context_, mailbox(), peer_, ports_, setbacks_, rail_ == nullptr ? "" : rail_->transport,
      Then<RailRef>([this](const absl::StatusOr<RailRef>& found) { OnSearched(found); }));
}

void Link::OnSearched(const absl::StatusOr<RailRef>& found) {
  search_.reset();
  searched_at_ = Now();
  if (found.ok()) {
    rail_ = *found;
    const bool first_choice = rail_->transport == ports_.front().transport;
    Log(first_choice ? LogLevel::kInfo : LogLevel::kWarning,
        absl::StrFormat("reading from node %s over %s: %s", Quote(peer_.node), rail_->transport,
                        rail_->reason));
  }
  for (Reply<RailRef>& waiter : std::exchange(waiters_, {})) waiter(found);
}

bool Link::CouldBeBetter() const {
  const auto best =
      std::ranges::find_if(ports_, [](const LocalPort& port) { return port.verdict.ok(); });
  return best->transport != rail_->transport;
}

}  // namespace rdmad
