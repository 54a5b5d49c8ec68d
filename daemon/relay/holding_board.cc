#include "daemon/relay/holding_board.h"

#include <ranges>
#include <utility>
#include <vector>

#include <algorithm>
#include "daemon/catalog/catalog.h"

namespace rdmad {
namespace {

constexpr size_t kDepartedRemembered = 64;
// A short fetch is then told once, with its install, and no write competes with it.
constexpr absl::Duration kCopiesDelay = absl::Milliseconds(2);

}  // namespace

HoldingBoard::HoldingBoard(const NodeContext& context, const StagingCache& cache)
    : Activity(context.scheduler.mailbox()), context_(context), cache_(cache) {}

void HoldingBoard::OnCopiesChanged(const ModelKey& key) {
  std::optional<Timer>& due = models_[key].due;
  if (!due) due = After(kCopiesDelay, [this, key] { Announce(key); });
}

void HoldingBoard::OnInstalled(SessionId session, const Stage& stage) {
  const FoundVersion* found = stage.staged();
  if (found == nullptr) return;
  Reader& connected = models_[found->model].connected[session];
  connected.installed = Sync::Of(found->model, found->version);
  connected.sequence = found->version.sequence();
  wire::Holding::Reader& reader = connected.entry;
  reader.set_client(stage.reader().client);
  reader.set_group(stage.reader().group);
  reader.set_rank(stage.reader().rank);
  reader.set_version_id(static_cast<uint64_t>(IdOf(found->version)));
  reader.set_connected(true);
  Announce(found->model);
}

void HoldingBoard::OnSessionClosed(SessionId session) {
  std::vector<ModelKey> changed;
  for (auto& [key, model] : models_) {
    auto reader = model.connected.extract(session);
    if (!reader) continue;
    model.departed.emplace_back(std::move(reader.mapped().entry)).set_connected(false);
    if (model.departed.size() > kDepartedRemembered) model.departed.pop_front();
    changed.push_back(key);
  }
  for (const ModelKey& key : changed) Announce(key);
}

void HoldingBoard::OnModelChanged(const ModelView& view) {
  if (view.record->versions().empty()) {
    records_.erase(view.key);
  } else {
    records_[view.key] = view.record;
  }
  const auto model = models_.find(view.key);
  if (model == models_.end()) return;
  const auto is_retired = [&](const wire::Holding::Reader& reader) {
    return FindVersion(*view.record, VersionId{reader.version_id()}) == nullptr;
  };
  // Once the model is removed, a client that stays connected must not keep its key alive (BOUNDED).
  const bool removed = view.record->versions().empty();
  if (removed) model->second.connected.clear();
  if (std::erase_if(model->second.departed, is_retired) > 0 || removed) Announce(view.key);
}

void HoldingBoard::AnnounceAgain() {
  for (const auto& [key, model] : models_) {
    context_.catalog.Send(&Catalog::SetHolding, key, model.announced);
  }
}

void HoldingBoard::Report(StatusReport& report) const {
  for (const auto& [key, model] : models_) {
    const auto record = records_.find(key);
    if (model.connected.empty() || record == records_.end()) continue;
    const auto& versions = record->second->versions();
    const wire::Version& newest = *versions.rbegin();
    const auto readers = std::views::values(model.connected);
    const Reader& stalest = *std::ranges::min_element(readers, {}, &Reader::sequence);
    // Numbers compare only within a run.
    const bool comparable =
        newest.run() == stalest.installed.run && newest.number() >= stalest.installed.version;
    StatusReport::Lag& lag = *report.add_lags();
    SetName(key, *lag.mutable_name());
    lag.set_versions(comparable ? newest.number() - stalest.installed.version
                                : std::ranges::count_if(versions, [&](const wire::Version& v) {
                                    return v.sequence() > stalest.sequence;
                                  }));
  }
}

void HoldingBoard::Announce(const ModelKey& key) {
  Model& model = models_[key];
  model.due.reset();
  wire::Holding holding;
  for (const auto& [version, plans] : cache_.ListCopies(key)) {
    wire::Holding::Copy& copy = *holding.add_copies();
    copy.set_version_id(static_cast<uint64_t>(version));
    copy.mutable_plans()->Add(plans.begin(), plans.end());
  }
  for (const VersionId id : cache_.ListFetches(key))
    holding.add_fetching(static_cast<uint64_t>(id));
  for (const auto& reader : std::views::values(model.connected))
    *holding.add_readers() = reader.entry;
  for (const auto& reader : model.departed) *holding.add_readers() = reader;
  if (holding.ByteSizeLong() > 0) *holding.mutable_node() = context_.self;

  if (std::exchange(model.announced, holding.SerializeAsString()) != model.announced) {
    context_.catalog.Send(&Catalog::SetHolding, key, model.announced);
  }
  if (model.announced.empty()) models_.erase(key);
}

}  // namespace rdmad
