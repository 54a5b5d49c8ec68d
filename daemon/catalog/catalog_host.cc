#include "daemon/catalog/catalog_host.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/text.h"
#include "common/units.h"
#include "daemon/catalog/key_value_store.h"

namespace rdmad::catalog {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(250);
// A sync writes many leased keys in a burst: a part for each rank, and each reader's holdings.
// Other nodes hear of them together, or with the next decision, if that comes sooner.
constexpr absl::Duration kGatheringTime = absl::Milliseconds(2);
constexpr uint64_t kMaxChangesBytes = 1 * kMiB;
constexpr size_t kMaxCatalogSessions = 16'384;
constexpr size_t kMaxKeys = 1'000'000;

}  // namespace

CatalogHost::CatalogHost(const Dependencies& deps)
    : Actor(deps.catalog_host), deps_(deps), catalog_id_(runtime().Random()) {}

void CatalogHost::Open(const wire::Process& from, const wire::OpenSession& request,
                       Reply<wire::Response> reply) {
  if (!hosting_since_) {
    if (!deps_.join.empty() && !deps_.IsSelf(from)) {
      return reply(Unavailable("node %s does not host the catalog; it joins %s, and so should all",
                               Quote(deps_.self.node()), deps_.join));
    }
    hosting_since_ = Now();
    Tick();
  }
  if (sessions_.size() >= kMaxCatalogSessions && !sessions_.contains(request.resume())) {
    return reply(ResourceExhausted("the built-in catalog is full, at %d nodes", sessions_.size()));
  }
  const uint64_t id = sessions_.contains(request.resume()) ? request.resume() : runtime().Random();
  sessions_[id].expires = Now() + kSessionLifetime;

  wire::Response response;
  wire::SessionOpened& opened = *response.mutable_session_opened();
  opened.set_session(id);
  opened.set_catalog(catalog_id_);
  opened.set_host_incarnation(deps_.self.incarnation());
  if (!deps_.address.empty()) {
    opened.set_settle_ms(absl::ToInt64Milliseconds(*hosting_since_ + kSettleTime - Now()));
  }
  reply(std::move(response));
}

void CatalogHost::Write(const wire::Process& /*from*/, const wire::Write& request,
                        Reply<wire::Response> reply) {
  const absl::StatusOr<Session*> writer = Renew(request.session());
  if (!writer.ok()) return reply(writer.status());
  const auto entry = entries_.find(request.key());
  const bool exists = entry != entries_.end() && entry->second.value.has_value();
  if (!exists && request.has_value() && entries_.size() >= kMaxKeys) {
    return reply(ResourceExhausted("the built-in catalog is full, at %d keys", kMaxKeys));
  }
  const bool applied =
      !request.has_if_revision() || request.if_revision() == (exists ? entry->second.revision : 0);
  if (applied && (exists || request.has_value())) {
    Set(request.key(), request.has_value() ? std::optional(request.value()) : std::nullopt,
        request.leased() ? request.session() : 0);
    if (request.has_if_revision()) {
      AnswerWatches();
    } else if (!gathering_) {
      gathering_ = After(kGatheringTime, [this] { AnswerWatches(); });
    }
  }
  (*writer)->awaited_revision = revision_;
  AnswerIfAwaited(**writer);
  wire::Response response;
  response.mutable_written()->set_applied(applied);
  response.mutable_written()->set_revision(revision_);
  reply(std::move(response));
}

void CatalogHost::Watch(const wire::Process& /*from*/, const wire::Watch& request,
                        Reply<wire::Response> reply) {
  const absl::StatusOr<Session*> found = Renew(request.session());
  if (!found.ok()) return reply(found.status());
  Session& session = **found;
  if (!request.has_after()) {
    session.awaited_revision = revision_;
    AnswerIfAwaited(session);
    wire::Response response;
    response.mutable_changes()->set_revision(revision_);
    return reply(std::move(response));
  }
  session.seen_revision = request.after();
  session.watch = std::move(reply);
  session.watch_until = Now() + kWatchWait;
  // A first watch is a request for the contents, even if there are none.
  request.after() == 0 ? AnswerWatch(session) : AnswerIfAwaited(session);
}

absl::StatusOr<CatalogHost::Session*> CatalogHost::Renew(uint64_t id) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return Unavailable("the catalog session has ended");
  found->second.expires = Now() + kSessionLifetime;
  return &found->second;
}

void CatalogHost::Set(const std::string& key, std::optional<std::string> value, uint64_t session) {
  Entry& entry = entries_[key];
  keys_by_revision_.erase(entry.revision);
  const uint64_t owner = value ? session : 0;
  entry = {std::move(value), ++revision_, owner};
  keys_by_revision_[revision_] = key;
}

void CatalogHost::AnswerWatches() {
  gathering_.reset();
  for (auto& [id, session] : sessions_) {
    session.awaited_revision = revision_;
    if (!session.watch.pending() || session.watch.abandoned()) continue;
    if (session.seen_revision < revision_ || Now() >= session.watch_until) AnswerWatch(session);
  }
}

void CatalogHost::AnswerIfAwaited(Session& session) {
  if (session.seen_revision < session.awaited_revision && session.watch.pending() &&
      !session.watch.abandoned()) {
    AnswerWatch(session);
  }
}

void CatalogHost::AnswerWatch(Session& session) {
  wire::Response response;
  wire::Changes& page = *response.mutable_changes();
  uint64_t size_bytes = 0;
  auto next = keys_by_revision_.upper_bound(session.seen_revision);
  for (; next != keys_by_revision_.end() && size_bytes < kMaxChangesBytes; ++next) {
    wire::Changes::Change& change = *page.add_changes();
    change.set_revision(next->first);
    change.set_key(next->second);
    if (const auto& value = entries_.at(next->second).value) change.set_value(*value);
    size_bytes += change.ByteSizeLong();
  }
  page.set_more(next != keys_by_revision_.end());
  if (page.more()) session.awaited_revision = revision_;
  page.set_revision(page.more() ? next->first - 1 : revision_);
  session.watch(std::move(response));
}

void CatalogHost::Tick() {
  const size_t ended = std::erase_if(sessions_, [this](const auto& entry) {
    return Now() >= entry.second.expires || entry.second.watch.abandoned();
  });
  if (ended > 0) {
    for (const auto& [key, entry] : entries_) {
      if (entry.session != 0 && !sessions_.contains(entry.session)) Set(key, std::nullopt, 0);
    }
  }
  AnswerWatches();
  ForgetSeenDeletions();
  tick_ = After(kTickInterval, [this] { Tick(); });
}

void CatalogHost::ForgetSeenDeletions() {
  uint64_t seen_by_all = revision_;
  for (const auto& [id, session] : sessions_) {
    seen_by_all = std::min(seen_by_all, session.seen_revision);
  }
  auto next = keys_by_revision_.upper_bound(compacted_revision_);
  while (next != keys_by_revision_.end() && next->first <= seen_by_all) {
    const auto entry = entries_.find(next->second);
    if (entry->second.value) {
      ++next;
    } else {
      entries_.erase(entry);
      next = keys_by_revision_.erase(next);
    }
  }
  compacted_revision_ = std::max(compacted_revision_, seen_by_all);
}

}  // namespace rdmad::catalog
