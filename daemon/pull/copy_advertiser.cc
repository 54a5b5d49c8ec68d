#include "daemon/pull/copy_advertiser.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "daemon/catalog/catalog.h"

namespace rdmad::pull {
namespace {

constexpr size_t kDepartedRemembered = 64;
// Announcements are delayed by this, so that a short fetch and its install share one write, which
// does not compete with the fetch.
constexpr absl::Duration kCopiesDelay = absl::Milliseconds(2);

}  // namespace

CopyAdvertiser::CopyAdvertiser(const Dependencies& deps, const CopyCache& cache)
    : Activity(deps.pull_service.mailbox()), deps_(deps), cache_(cache) {}

CopyAdvertiser::Reader& CopyAdvertiser::Seated(const ModelKey& key,
                                               const PullRequest::Reader& reader) {
  Reader& seated = models_[key].connected[{reader.session, reader.group, reader.rank}];
  seated.entry.set_client(reader.client);
  seated.entry.set_group(reader.group);
  seated.entry.set_rank(reader.rank);
  seated.entry.set_size(reader.size);
  seated.entry.set_connected(true);
  return seated;
}

void CopyAdvertiser::OnInstalled(const PullRequest& stage) {
  const FoundVersion* found = stage.staged();
  if (found == nullptr) return;
  const PullRequest::Reader& who = stage.reader();
  // A client that has joined, left or changed its group still counts as one reader.
  std::erase_if(models_[found->model].connected, [&](const auto& entry) {
    return std::get<SessionId>(entry.first) == who.session && entry.second.open_requests == 0;
  });
  Reader& reader = Seated(found->model, who);
  reader.sequence = found->version.sequence();
  reader.entry.set_version_id(static_cast<uint64_t>(catalog::IdOf(found->version)));
  reader.entry.set_run(found->version.run());
  reader.entry.set_version_number(found->version.number());
  reader.entry.set_installed_micros(deps_.clock.NowMicros());
  Announce(found->model);
}

void CopyAdvertiser::OnOpened(uint64_t request, const ModelKey& key,
                              const PullRequest::Reader& reader) {
  open_requests_[{reader.session, request}] = {key, {reader.session, reader.group, reader.rank}};
  Reader& seated = Seated(key, reader);
  ++seated.open_requests;
  // A reader that has installed before is already listed.
  if (seated.sequence == 0) AnnounceSoon(key);
}

void CopyAdvertiser::OnEnded(SessionId session, uint64_t request) {
  const auto ended = open_requests_.extract({session, request});
  if (!ended) return;
  const auto& [key, seat] = ended.mapped();
  std::map<Seat, Reader>& connected = models_.at(key).connected;
  Reader& seated = connected.at(seat);
  if (--seated.open_requests > 0 || seated.sequence != 0) return;
  connected.erase(seat);
  Announce(key);
}

void CopyAdvertiser::OnSessionClosed(SessionId session) {
  std::erase_if(open_requests_, [&](const auto& open) { return open.first.first == session; });
  std::vector<ModelKey> changed;
  for (auto& [key, model] : models_) {
    auto seat = model.connected.lower_bound({session, "", 0});
    for (; seat != model.connected.end() && std::get<SessionId>(seat->first) == session;
         seat = model.connected.erase(seat)) {
      changed.push_back(key);
      if (seat->second.sequence == 0) continue;
      model.departed.emplace_back(std::move(seat->second.entry)).set_connected(false);
      if (model.departed.size() > kDepartedRemembered) model.departed.pop_front();
    }
  }
  for (const ModelKey& key : changed) Announce(key);
}

void CopyAdvertiser::OnModelChanged(const catalog::ModelView& view) {
  if (view.record->versions().empty()) {
    records_.erase(view.key);
  } else {
    records_[view.key] = view.record;
  }
  const auto model = models_.find(view.key);
  if (model == models_.end()) return;
  const auto is_retired = [&](const wire::Holding::Reader& reader) {
    return catalog::FindVersion(*view.record, catalog::VersionId{reader.version_id()}) == nullptr;
  };
  size_t changes = std::erase_if(model->second.departed, is_retired);
  for (Reader& reader : std::views::values(model->second.connected)) {
    if (reader.sequence == 0 || reader.sequence > view.record->removed_through()) continue;
    reader.sequence = 0;
    reader.entry.clear_version_id();
    ++changes;
  }
  // Once the model is removed, an idle client must not keep its holding's key alive (BOUNDED).
  std::erase_if(model->second.connected, [](const auto& entry) {
    return entry.second.sequence == 0 && entry.second.open_requests == 0;
  });
  if (changes > 0) Announce(view.key);
}

void CopyAdvertiser::AnnounceAgain() {
  for (const auto& [key, model] : models_) {
    deps_.catalog.Send(&catalog::Catalog::SetHolding, key, model.announced);
  }
}

void CopyAdvertiser::Report(metrics::StatusReport& report) const {
  for (const auto& [key, model] : models_) {
    const auto record = records_.find(key);
    auto readers = std::views::values(model.connected) |
                   std::views::filter([](const Reader& reader) { return reader.sequence != 0; });
    if (readers.empty() || record == records_.end()) continue;
    const auto& versions = record->second->versions();
    const wire::Version& newest = *versions.rbegin();
    const Reader& stalest = *std::ranges::min_element(readers, {}, &Reader::sequence);
    const uint64_t installed = stalest.entry.version_number();
    // Numbers compare only within a run.
    const bool comparable = newest.run() == stalest.entry.run() && newest.number() >= installed;
    metrics::StatusReport::Lag& lag = *report.add_lags();
    metrics::SetName(key, *lag.mutable_name());
    lag.set_versions(comparable ? newest.number() - installed
                                : std::ranges::count_if(versions, [&](const wire::Version& v) {
                                    return v.sequence() > stalest.sequence;
                                  }));
  }
}

void CopyAdvertiser::AnnounceSoon(const ModelKey& key) {
  std::optional<Timer>& due = models_[key].due;
  if (!due) due = After(kCopiesDelay, [this, key] { Announce(key); });
}

void CopyAdvertiser::Announce(const ModelKey& key) {
  Model& model = models_[key];
  model.due.reset();
  wire::Holding holding;
  for (const auto& [version, plans] : cache_.ListCopies(key)) {
    wire::Holding::Copy& copy = *holding.add_copies();
    copy.set_version_id(static_cast<uint64_t>(version));
    copy.mutable_plans()->Add(plans.begin(), plans.end());
  }
  for (const catalog::VersionId id : cache_.ListFetches(key))
    holding.add_fetching(static_cast<uint64_t>(id));
  for (const auto& reader : std::views::values(model.connected))
    *holding.add_readers() = reader.entry;
  for (const auto& reader : model.departed) *holding.add_readers() = reader;
  if (holding.ByteSizeLong() > 0) *holding.mutable_node() = deps_.self;

  if (std::exchange(model.announced, holding.SerializeAsString()) != model.announced) {
    deps_.catalog.Send(&catalog::Catalog::SetHolding, key, model.announced);
  }
  if (model.announced.empty()) models_.erase(key);
}

}  // namespace rdmad::pull
