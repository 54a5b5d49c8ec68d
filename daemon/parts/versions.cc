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

bool AnyIsLeased(const std::vector<PartRef>& parts, const std::vector<LeaseRef>& leases) {
  return std::ranges::any_of(leases, [&](const LeaseRef& lease) {
    return std::ranges::find_first_of(lease->parts, parts) != lease->parts.end();
  });
}

// Null if it may go to make room.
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
  const auto model = models_.find(part->second->model);  // The record came first: see Node.
  if (model == models_.end()) return DropPart(id);
  model->second.committed.push_back(id);
  DropRetired(model->second);
}

void Versions::OnModelChanged(const catalog::ModelView& view) {
  Model& model = models_[view.key];
  if (view.record->revision() == 0 && model.committed.empty()) {
    models_.erase(view.key);
    return;
  }
  if (std::exchange(model.view, view).record == view.record || model.committed.empty()) return;
  DropRetired(model);
  // A model that has been removed will not be back for its segments.
  if (view.record->versions().empty())
    deps_.memory.Send(&memory::Memory::Trim, Reply<v1::TrimResponse>());
}

void Versions::OnMembersChanged(const catalog::MembersRef& members) {
  for (auto& [key, model] : models_) model.view.members = members;
}

void Versions::Grant(const std::vector<uint64_t>& parts, LeaseTerms terms, Reply<LeaseRef> reply) {
  auto lease = std::make_shared<Lease>(Lease{std::move(terms), Now()});
  for (const uint64_t id : parts) {
    const auto part = parts_.find(id);
    if (part == parts_.end()) {
      return reply(NotFound("node %s no longer holds it, as it was retired or the daemon restarted",
                            Quote(deps_.node_name)));
    }
    lease->parts.push_back(part->second);
  }
  if (lease->terms.purpose.empty() && !parts.empty()) {
    lease->terms.purpose =
        catalog::DescribeVersion(lease->parts[0]->model, lease->parts[0]->version);
  }
  std::erase_if(leases_, [](const auto& earlier) { return earlier.expired(); });
  leases_.push_back(lease);
  reply(std::move(lease));
}

void Versions::Peek(const std::vector<uint64_t>& parts, Reply<std::vector<PartRef>> reply) {
  std::vector<PartRef> found;
  for (const uint64_t id : parts) {
    const auto part = parts_.find(id);
    found.push_back(part == parts_.end() ? nullptr : part->second);
  }
  reply(std::move(found));
}

void Versions::ListPartsOnGpus(Reply<std::map<uint64_t, std::string>> reply) {
  std::map<uint64_t, std::string> gpus;
  for (const auto& [id, part] : parts_) {
    if (part->segment->gpu() != nullptr) gpus[id] = part->segment->gpu_uuid();
  }
  reply(std::move(gpus));
}

void Versions::ListEvictable(Reply<memory::EvictionCandidates> reply) {
  memory::EvictionCandidates candidates;
  const std::vector<LeaseRef> leases = LiveLeases();
  for (const LeaseRef& lease : leases) {
    candidates.blockers.push_back(absl::StrCat(lease->terms.holder, " has held ",
                                               lease->terms.purpose, " for ",
                                               FormatSeconds(Now() - lease->since)));
  }
  for (const auto& [key, model] : models_) {
    if (model.committed.empty()) continue;
    for (const wire::Version& version : model.view.record->versions()) {
      const std::vector<PartRef> parts = PartsHere(version);
      uint64_t host_bytes = 0;
      for (const PartRef& part : parts) {
        if (part->segment->gpu() == nullptr) host_bytes += part->segment->size_bytes();
      }
      if (host_bytes == 0 || AnyIsLeased(parts, leases)) continue;
      if (const char* why = WhyKept(model.view, version)) {
        candidates.blockers.push_back(absl::StrCat(catalog::DescribeVersion(key, version.number()),
                                                   " in namespace ", Quote(key.name_space), why));
        continue;
      }
      memory::EvictionCandidates::Evictable& item = candidates.evictable.emplace_back();
      item.model = key;
      item.size_bytes = host_bytes;
      item.is_over = catalog::Lives(model.view).IsOver(version);
      item.evict = [self = deps_.versions, model_key = key, id = catalog::IdOf(version)] {
        self.Send(&Versions::Evict, model_key, id);
      };
    }
  }
  reply(std::move(candidates));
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

void Versions::DropRetired(Model& model) {
  std::set<uint64_t> kept;
  for (const wire::Version& version : model.view.record->versions()) {
    for (const PartRef& part : PartsHere(version)) kept.insert(part->id);
  }
  std::erase_if(model.committed, [&](uint64_t id) {
    if (!kept.contains(id)) parts_.erase(id);
    return !kept.contains(id);
  });
}

// Things may have changed since the survey.
void Versions::Evict(const ModelKey& key, catalog::VersionId id) {
  if (!models_.contains(key)) return;
  Model& model = models_.at(key);
  const wire::Version* version = catalog::FindVersion(*model.view.record, id);
  if (version == nullptr || WhyKept(model.view, *version) != nullptr) return;
  const std::vector<PartRef> parts = PartsHere(*version);
  if (parts.empty() || AnyIsLeased(parts, LiveLeases())) return;

  // The parts go when the record has let go of them, so that a pin cannot come too late. Without
  // the catalog they go at once, and a pull of the version fails at its lease.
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

std::vector<LeaseRef> Versions::LiveLeases() const {
  std::vector<LeaseRef> live;
  for (const std::weak_ptr<const Lease>& entry : leases_) {
    if (LeaseRef lease = entry.lock()) live.push_back(std::move(lease));
  }
  return live;
}

}  // namespace rdmad::parts
