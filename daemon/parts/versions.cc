#include "daemon/parts/versions.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/lives.h"

namespace rdmad::parts {
namespace {

memory::EvictionCandidates::Evictable AsEvictable(const std::vector<PartRef>& parts) {
  memory::EvictionCandidates::Evictable item;
  for (const PartRef& part : parts) {
    item.model = part->model;
    item.size_bytes += part->buffer->home()->size_bytes();
    item.segments.push_back(part->buffer->home()->id());
  }
  return item;
}

// Why the version cannot be evicted, or null if it can.
const char* WhyKept(const catalog::ModelView& view, const wire::Version& version) {
  if (catalog::IsPinned(*view.record, catalog::IdOf(version))) return " is pinned";
  if (&version != &*view.record->versions().rbegin()) return nullptr;
  return view.members->settled && catalog::Lives(view).IsOver(version) ? nullptr : " is the newest";
}

}  // namespace

Versions::Versions(const Dependencies& deps) : Actor(deps.versions), deps_(deps) {}

void Versions::MarkCommitted(uint64_t id) {
  const auto part = parts_.find(id);
  if (part == parts_.end()) return;
  const auto model = models_.find(part->second->model);  // OnModelChanged ran first: see Node.
  if (model == models_.end()) return DropPart(id);
  model->second.committed.push_back(id);
  DropRetired(model->second, wire::Model());
}

void Versions::OnModelChanged(const catalog::ModelView& view) {
  Model& model = models_[view.key];
  if (view.record->revision() == 0 && model.committed.empty()) {
    models_.erase(view.key);
    return;
  }
  const catalog::ModelRecord before = std::exchange(model.view, view).record;
  if (before == view.record || model.committed.empty()) return;
  DropRetired(model, *before);
  if (!view.record->versions().empty()) return;
  // The model has been removed, so it will not reuse its spare segments.
  retired_.Forget(view.key);
  deps_.memory.Send(&memory::Memory::Trim, Reply<v1::TrimResponse>());
}

void Versions::OnMembersChanged(const catalog::MembersRef& members) {
  for (auto& [key, model] : models_) model.view.members = members;
}

void Versions::Grant(const std::vector<uint64_t>& parts, LeaseTerms terms, Reply<LeaseRef> reply) {
  auto lease = std::make_shared<Lease>(Lease{std::move(terms), Now()});
  for (const uint64_t id : parts) {
    const auto kept = parts_.find(id);
    PartRef part = kept != parts_.end() ? kept->second : retired_.ClaimPart(id, Now());
    if (part == nullptr) {
      return reply(NotFound("node %s no longer holds it, as it was retired or the daemon restarted",
                            Quote(deps_.node_name)));
    }
    lease->parts.push_back(std::move(part));
  }
  if (lease->terms.purpose.empty() && !parts.empty()) {
    lease->terms.purpose =
        catalog::DescribeVersion(lease->parts[0]->model, lease->parts[0]->version);
  }
  if (leases_.size() == leases_.capacity()) {
    std::erase_if(leases_, [](const auto& earlier) { return earlier.lease.expired(); });
    leases_.reserve(2 * leases_.size());
  }
  leases_.push_back({lease});
  reply(std::move(lease));
}

void Versions::SetIdle(const LeaseRef& lease, const GiveUp& give_up) {
  for (LeaseEntry& entry : leases_) {
    if (entry.lease.lock() == lease) entry.give_up = give_up;
  }
}

void Versions::Recall(const wire::Process& /*from*/, const wire::Recall& request,
                      Reply<wire::Response> reply) {
  const ModelKey key = {request.name_space(), request.model()};
  const wire::Version* version = retired_.ClaimVersion(key, request.number(), Now());
  // The reader may have heard of the retirement first.
  if (const auto model = models_.find(key); version == nullptr && model != models_.end()) {
    version = catalog::FindVersion(*model->second.view.record, request.number(), std::nullopt)
                  .value_or(nullptr);
  }
  if (version == nullptr) return reply(NotFound("it has been retired or removed"));
  wire::Response response;
  *response.mutable_recalled() = *version;
  reply(std::move(response));
}

void Versions::Peek(const std::vector<uint64_t>& parts, Reply<std::vector<PartRef>> reply) {
  std::vector<PartRef> found;
  for (const uint64_t id : parts) {
    const auto part = parts_.find(id);
    found.push_back(part == parts_.end() ? nullptr : part->second);
  }
  reply(std::move(found));
}

void Versions::ListPlacements(Reply<std::map<uint64_t, Placement>> reply) {
  std::map<uint64_t, Placement> placements;
  for (const auto& [id, part] : parts_) {
    Placement placement = {part->buffer->gpu(), part->arrangement};
    if (!placement.gpu.empty() || part->arrangement != nullptr)
      placements[id] = std::move(placement);
  }
  reply(std::move(placements));
}

void Versions::ListEvictable(Reply<memory::EvictionCandidates> reply) {
  memory::EvictionCandidates candidates;
  for (const LeaseRef& lease : LiveLeases()) {
    candidates.blockers.push_back(absl::StrCat(lease->terms.holder, " has held ",
                                               lease->terms.purpose, " for ",
                                               FormatSeconds(Now() - lease->since)));
  }
  const Uses uses = FindUses();
  ListRetired(uses, candidates);
  for (const auto& [key, model] : models_) {
    if (!model.committed.empty()) ListVersionsOf(model, uses, candidates);
  }
  std::ranges::stable_partition(candidates.evictable,
                                [](const auto& item) { return !item.only_for_pushes; });
  reply(std::move(candidates));
}

void Versions::ListRetired(const Uses& uses, memory::EvictionCandidates& candidates) const {
  // Lingering parts expire soon by themselves. They are listed so that nothing else is evicted
  // meanwhile.
  for (const PartRef& part : retired_.ListLingering()) {
    memory::EvictionCandidates::Evictable item = AsEvictable({part});
    if (uses.contains(part->id)) continue;
    item.evict = [] {};
    candidates.evictable.push_back(std::move(item));
    candidates.blockers.push_back(catalog::DescribeVersion(part->model, part->version) +
                                  " lingers for readers that are late");
  }
  std::set<uint64_t> seen;
  for (const LeaseRef& lease : LiveLeases()) {
    for (const PartRef& part : lease->parts) {
      if (parts_.contains(part->id) || uses.at(part->id) != Use::kIdle) continue;
      memory::EvictionCandidates::Evictable item = AsEvictable({part});
      if (!seen.insert(part->id).second) continue;
      item.only_for_pushes = true;
      item.evict = [self = deps_.versions, id = part->id] {
        self.Send(&Versions::EndIdleLeases, id);
      };
      candidates.evictable.push_back(std::move(item));
    }
  }
}

// Evicting a version with idle leases takes two steps: it is retired first, and ListRetired then
// lists its parts.
void Versions::ListVersionsOf(const Model& model, const Uses& uses,
                              memory::EvictionCandidates& candidates) const {
  const ModelKey& key = model.view.key;
  for (const wire::Version& version : model.view.record->versions()) {
    const std::vector<PartRef> parts = PartsHere(version);
    memory::EvictionCandidates::Evictable item = AsEvictable(parts);
    if (parts.empty()) continue;
    const Use use = UseOf(parts, uses);
    if (const char* why = WhyKept(model.view, version)) {
      std::ranges::copy(item.segments, std::back_inserter(candidates.kept_segments));
      if (use == Use::kActive) continue;  // Its lease is already among the blockers.
      candidates.blockers.push_back(absl::StrCat(catalog::DescribeVersion(key, version.number()),
                                                 " in namespace ", Quote(key.name_space), why));
    } else if (use != Use::kActive) {
      item.is_over = catalog::Lives(model.view).IsOver(version);
      item.only_for_pushes = use == Use::kIdle;
      item.evict = [self = deps_.versions, key, id = catalog::IdOf(version)] {
        self.Send(&Versions::Evict, key, id);
      };
      candidates.evictable.push_back(std::move(item));
    }
  }
}

void Versions::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  for (const LeaseRef& lease : LiveLeases()) {
    metrics::StatusReport::Lease& entry = *report.add_leases();
    entry.set_holder(lease->terms.holder);
    entry.set_purpose(lease->terms.purpose);
    entry.set_age_seconds(absl::ToDoubleSeconds(Now() - lease->since));
    entry.set_overdue(Now() > lease->terms.due);
  }
  reply(std::move(report));
}

void Versions::DropRetired(Model& model, const wire::Model& before) {
  std::set<uint64_t> kept;
  for (const wire::Version& version : model.view.record->versions()) {
    for (const PartRef& part : PartsHere(version)) kept.insert(part->id);
  }
  std::erase_if(model.committed, [&](uint64_t id) {
    if (kept.contains(id)) return false;
    if (auto part = parts_.extract(id)) {
      retired_.Add(std::move(part.mapped()), catalog::FindVersion(before, catalog::VersionId{id}),
                   Now());
    }
    return true;
  });
  ExpireRetired();
}

void Versions::ExpireRetired() {
  const std::optional<absl::Time> next = retired_.Expire(Now());
  retired_timer_ = next ? At(*next, [this] { ExpireRetired(); }) : Timer();
}

// Checks again, since the leases may have changed since the part was listed.
void Versions::EndIdleLeases(uint64_t part) {
  const Uses uses = FindUses();
  if (!uses.contains(part) || uses.at(part) != Use::kIdle) return;
  const auto is_it = [part](const PartRef& other) { return other->id == part; };
  for (const auto& [entry, give_up] : leases_) {
    const LeaseRef lease = entry.lock();
    if (lease == nullptr || std::ranges::none_of(lease->parts, is_it)) continue;
    for (const PartRef& leased : lease->parts) retired_.Forget(leased->id);
    give_up(NotFound(
        "it retired while this pull waited for memory, and a push on node %s needed its room",
        Quote(deps_.node_name)));
  }
}

// Checks again, since the version may have been pinned or leased since it was listed.
void Versions::Evict(const ModelKey& key, catalog::VersionId id) {
  if (!models_.contains(key)) return;
  Model& model = models_.at(key);
  const wire::Version* version = catalog::FindVersion(*model.view.record, id);
  if (version == nullptr || WhyKept(model.view, *version) != nullptr) return;
  const std::vector<PartRef> parts = PartsHere(*version);
  if (parts.empty() || UseOf(parts, FindUses()) == Use::kActive) return;

  // Normally the parts are freed only once the record has dropped the version, so that eviction
  // cannot race with a pin. Without the catalog they are freed at once, and a pull of the version
  // fails when it asks for its lease.
  if (!model.view.members->settled) {
    for (const PartRef& part : parts) parts_.erase(part->id);
  }
  if (!model.retiring.insert(id).second) return;
  LogInfo("evicting %s to make room",
          catalog::DescribeForLog(key, version->run(), version->number()));
  const catalog::Catalog::Change retire = [id](wire::Model& changed) {
    catalog::Evict(changed, id);
    return absl::OkStatus();
  };
  deps_.catalog.Send(
      &catalog::Catalog::Update, key, retire, Now() + catalog::kSessionLifetime,
      Then<catalog::ModelRecord>([this, key, id](const absl::StatusOr<catalog::ModelRecord>&) {
        if (models_.contains(key)) models_.at(key).retiring.erase(id);
      }));
}

std::vector<PartRef> Versions::PartsHere(const wire::Version& version) const {
  std::vector<PartRef> parts;
  if (catalog::IsOnlyInStore(version)) return parts;
  for (const wire::Version::Part& listed : version.parts()) {
    const auto part = parts_.find(listed.id());
    if (part != parts_.end()) parts.push_back(part->second);
  }
  return parts;
}

Versions::Uses Versions::FindUses() const {
  Uses uses;
  for (const auto& [entry, give_up] : leases_) {
    const LeaseRef lease = entry.lock();
    if (lease == nullptr) continue;
    for (const PartRef& part : lease->parts)
      uses[part->id] = std::max(uses[part->id], give_up ? Use::kIdle : Use::kActive);
  }
  return uses;
}

Versions::Use Versions::UseOf(const std::vector<PartRef>& parts, const Uses& uses) {
  Use most = Use::kNone;
  for (const PartRef& part : parts) {
    if (const auto use = uses.find(part->id); use != uses.end()) most = std::max(most, use->second);
  }
  return most;
}

std::vector<LeaseRef> Versions::LiveLeases() const {
  std::vector<LeaseRef> live;
  for (const LeaseEntry& entry : leases_) {
    if (LeaseRef lease = entry.lease.lock()) live.push_back(std::move(lease));
  }
  return live;
}

}  // namespace rdmad::parts
