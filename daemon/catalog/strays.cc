#include "daemon/catalog/strays.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::catalog {
namespace {

// How often a stray is called, to check that it is alive and to refresh its roster.
constexpr absl::Duration kRollCallInterval = absl::Seconds(2);
// How long a reader waits for a holder that the catalog no longer lists.
constexpr absl::Duration kRollCallTimeout = absl::Seconds(2);

// How long a holder that did not answer is left alone, so that not every pull waits for a machine
// that has vanished.
constexpr absl::Duration kSilenceMemory = absl::Seconds(5);

// How long a stray is kept after the last pull that asked for it. A longer pull must seek it again.
constexpr absl::Duration kStrayLifetime = absl::Minutes(30);

std::string Serialised(const std::shared_ptr<const wire::Roster>& roster) {
  return roster == nullptr ? "" : roster->SerializeAsString();
}

}  // namespace

Strays::Strays(const Dependencies& deps, const MembersRef& members,
               std::function<void(const ModelKey&)> on_change)
    : Activity(deps.catalog.mailbox()),
      deps_(deps),
      members_(members),
      on_change_(std::move(on_change)) {}

void Strays::Seek(const ModelKey& model, const wire::Version& version, Reply<void> reply) {
  std::vector<Contact*> awaited;
  for (int i = 0; i < std::min(version.holders_size(), version.addresses_size()); ++i) {
    const wire::Process& holder = version.holders(i);
    // If the node's name is listed, then either this holder is a member, or its daemon has
    // restarted.
    if (members_->by_name.contains(holder.node()) || holder.node() == deps_.self.node() ||
        version.addresses(i).empty()) {
      continue;
    }
    const auto [entry, is_new] = contacts_.try_emplace({model, holder.incarnation()});
    Contact& contact = entry->second;
    contact.wanted_until = Now() + kStrayLifetime;
    if (contact.state == State::kCalling) awaited.push_back(&contact);
    if (!is_new) continue;
    *contact.member.mutable_process() = holder;
    contact.member.set_address(version.addresses(i));
    Call(entry->first);
  }
  std::vector<Reply<bool>> replies = Gather(
      awaited.size(), Reply<std::vector<bool>>([told = std::move(reply)](const auto&) mutable {
        told(absl::OkStatus());
      }));
  for (size_t i = 0; i < awaited.size(); ++i) awaited[i]->waiters.push_back(std::move(replies[i]));
}

std::map<std::string, wire::Member> Strays::List() const {
  std::map<std::string, wire::Member> strays;
  for (const auto& [key, contact] : contacts_) {
    if (contact.state == State::kAnswers) strays[contact.member.process().node()] = contact.member;
  }
  return strays;
}

void Strays::AddRosters(const ModelKey& model, RostersRef& rosters) const {
  for (auto it = contacts_.lower_bound({model, 0});
       it != contacts_.end() && it->first.first == model; ++it) {
    const std::string& node = it->second.member.process().node();
    if (it->second.roster == nullptr || members_->by_name.contains(node)) continue;
    RostersByNode more = rosters->all;
    more[node] = it->second.roster;
    rosters = std::make_shared<Rosters>(std::move(more));
  }
}

void Strays::Call(const Key& key) {
  wire::Request request;
  wire::Consult& consult = *request.mutable_consult();
  consult.set_name_space(key.first.name_space);
  consult.set_model(key.first.model);
  consult.set_only_own(true);
  deps_.peers.Call(rpc::Peer::Of(contacts_.at(key).member), std::move(request),
                   Then<wire::Response>(std::bind_front(&Strays::OnAnswer, this, key)),
                   kRollCallTimeout);
}

void Strays::OnAnswer(const Key& key, const absl::StatusOr<wire::Response>& response) {
  Contact& contact = contacts_.at(key);
  const std::string& node = contact.member.process().node();
  const bool is_stray =
      response.ok() && !members_->by_name.contains(node) && Now() < contact.wanted_until;
  const State before = std::exchange(contact.state, is_stray ? State::kAnswers : State::kSilent);
  const std::string roster_before = Serialised(std::exchange(contact.roster, nullptr));
  if (is_stray && !response->knowledge().rosters().empty()) {
    contact.roster = std::make_shared<wire::Roster>(response->knowledge().rosters(0));
  }
  if (is_stray && before != State::kAnswers) {
    LogWarning("node %s has lost the catalog, but still answers, so what it holds can be pulled",
               Quote(node));
  }
  contact.next = is_stray ? After(kRollCallInterval, [this, key] { Call(key); })
                          : After(response.ok() ? absl::ZeroDuration() : kSilenceMemory,
                                  [this, key] { contacts_.erase(key); });
  if (is_stray != (before == State::kAnswers) || Serialised(contact.roster) != roster_before) {
    on_change_(key.first);
  }
  for (Reply<bool>& waiter : std::exchange(contact.waiters, {})) waiter(is_stray);
}

}  // namespace rdmad::catalog
