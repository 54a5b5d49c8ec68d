#include "daemon/transfer/version_search.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/catalog/catalog.h"
#include "daemon/disk/archive.h"
#include "daemon/log.h"
#include "daemon/planner/planner.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

constexpr int kMaxManifestFailures = 5;
constexpr absl::Duration kSearchRetryInterval = absl::Milliseconds(200);

constexpr absl::string_view kLostPayload = "rdmad/lost";

bool HasFallback(const NodeContext& context, const ModelView& view, const VersionQuery& query,
                 const wire::Version& found) {
  const auto has_same_holders = [&](const wire::Version& older) {
    return std::ranges::equal(older.holders(), found.holders(), {}, &wire::Process::incarnation,
                              &wire::Process::incarnation);
  };
  // A subscription asks by ID for the newest.
  return (query.wants_newest() || query.id) &&
         std::ranges::any_of(view.record->versions(), [&](const wire::Version& older) {
           return older.sequence() < found.sequence() && older.run() == found.run() &&
                  (!has_same_holders(older) || !context.config.store.empty() ||
                   !ListRelays(view, IdOf(older)).empty());
         });
}

// Whether some of it is on no node, and not in the store.
bool HasGap(const FoundVersion& found) {
  if (found.in_store.ok() || !found.relays.empty()) return false;
  const auto is_gone = [&](const TileSource& source) {
    return found.members->IsGone(found.HolderOf(source.rank));
  };
  std::set<const Tiling*> seen;
  return std::ranges::any_of(found.manifest->tensors(), [&](const Manifest::Tensor& tensor) {
    return seen.insert(tensor.tiling).second &&
           std::ranges::any_of(*tensor.tiling, [&](const Tile& tile) {
             return std::ranges::all_of(tile.sources, is_gone);
           });
  });
}

}  // namespace

absl::Status MarkLost(absl::Status error) {
  error.SetPayload(kLostPayload, absl::Cord());
  return error;
}

bool IsLost(const absl::Status& error) { return error.GetPayload(kLostPayload).has_value(); }

Peer FoundVersion::RelayPeer(const NodeContext& context) const {
  if (relays.empty() || context.IsSelf(relays.front().process)) return {};
  return Peer::Of(relays.front().process, relays.front().address);
}

Peer FoundVersion::MetadataPeer(const NodeContext& context) const {
  if (context.IsSelf(HolderOf(0))) return {};
  const wire::Member* member = members->Find(HolderOf(0));
  return member != nullptr ? Peer::Of(*member) : RelayPeer(context);
}

absl::Status FoundVersion::Lost(const wire::Process& holder) const {
  if (!in_store.ok() && !absl::IsNotFound(in_store)) {
    return MarkLost({in_store.code(), absl::StrCat("only the store has it, and ",
                                                   Finding::Of(in_store).ToString())});
  }
  return MarkLost(
      Unavailable("node %s, which held it, has died, restarted or left; push a new version",
                  Quote(holder.node())));
}

VersionSearch::VersionSearch(const NodeContext& context, VersionQuery query,
                             Reply<FoundVersion> done, std::function<void()> on_warning)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      query_(std::move(query)),
      done_(std::move(done)),
      on_warning_(std::move(on_warning)) {
  Look();
}

absl::Status VersionSearch::TimedOut() const {
  return DeadlineExceeded("timed out after %s: %s", FormatSeconds(query_.timeout), waiting_for_);
}

void VersionSearch::Look() {
  context_.catalog.Send(&Catalog::Read, query_.model,
                        Then<ModelView>([this](const auto& view) { OnView(view); }));
}

void VersionSearch::OnView(const absl::StatusOr<ModelView>& view) {
  if (view.ok()) return Examine(*view);
  pause_ = After(kSearchRetryInterval, [this] { Look(); });  // The catalog actor restarted.
}

void VersionSearch::Examine(const ModelView& view) {
  absl::StatusOr<VersionChoice> choice = ChooseVersion(view, query_);
  if (!choice.ok()) return done_(choice.status());
  if (!choice->warning.empty()) {
    if (std::exchange(warning_, choice->warning).empty() && on_warning_) on_warning_();
    return WaitForChange(view, choice->warning);
  }
  warning_.clear();
  const wire::Version* version = choice->version;
  if (version == nullptr) {
    if (!choice->passed_over.empty()) return done_(query_.why_lost);
    return WaitForChange(view, view.catalog.ok()
                                   ? ExplainAbsence(*view.record, query_.version, query_.run)
                                   : view.catalog.message());
  }
  for (const wire::Process& holder : version->holders()) {
    if (!view.members->settled && view.members->Find(holder) == nullptr) {
      return WaitForChange(view, absl::StrCat("node ", Quote(holder.node()), " has not rejoined"));
    }
  }
  FoundVersion found = {.model = query_.model,
                        .version = *version,
                        .members = view.members,
                        .passed_over = std::move(choice->passed_over),
                        .takes_part = choice->takes_part,
                        .has_fallback = HasFallback(context_, view, query_, *version)};
  if (!found.passed_over.empty() && manifest_failures_ == 0) {
    LogWarning("passing over version %s for %s: %s", absl::StrJoin(found.passed_over, " and "),
               found.Describe(), query_.why_lost.message());
  }
  found.relays = ListRelays(view, IdOf(found.version));
  OrderRelays(found.relays, /*plan=*/0, runtime());
  const auto is_gone = std::bind_front(&Members::IsGone, view.members.get());
  if (std::ranges::none_of(found.version.holders(), is_gone)) return GetManifest(std::move(found));
  TryStore(std::move(found));
}

void VersionSearch::TryStore(FoundVersion found) {
  waiting_for_ = "the store has not answered";
  context_.archive.Send(&Archive::LoadDocuments, found.model, found.version,
                        Then<std::vector<DocumentRef>>([this, found](auto documents) mutable {
                          found.in_store = documents.status();
                          if (documents.ok()) found.documents = *std::move(documents);
                          GetManifest(std::move(found));
                        }));
}

void VersionSearch::WaitForChange(const ModelView& view, absl::string_view why) {
  waiting_for_ = std::string(why);
  context_.catalog.Send(&Catalog::NextChange, query_.model, view.serial,
                        Then<ModelView>([this](const auto& next) { OnView(next); }));
}

void VersionSearch::GetManifest(FoundVersion found) {
  absl::Status lost;
  std::vector<std::string> asked;
  for (const wire::Process& holder : found.version.holders()) {
    if (context_.IsSelf(holder)) continue;
    if (found.members->Find(holder) == nullptr) {
      lost.Update(found.Lost(holder));
    } else {
      asked.push_back(Quote(holder.node()));
    }
  }
  std::vector<LayoutSource> sources = ListLayoutSources(context_, found.version, *found.members);
  for (LayoutSource& source : sources) {
    // A holder may have died without the catalog knowing yet.
    const bool try_relay = manifest_failures_ % 2 == 1 && !found.relays.empty();
    if (source.peer.is_local() || try_relay) source.peer = found.RelayPeer(context_);
  }

  const std::string whom = asked.empty() ? "this node" : "node " + ListSome(asked);
  waiting_for_ = absl::StrCat(whom, " has not delivered its layout");
  auto on_manifest = [this, found = std::move(found), lost,
                      whom](absl::StatusOr<ManifestRef> manifest) mutable {
    if (manifest.ok()) {
      found.manifest = *std::move(manifest);
      const bool is_lost = !lost.ok() && query_.wants_whole && found.has_fallback && HasGap(found);
      return is_lost ? PassOver(found.version, lost) : done_(std::move(found));
    }
    const bool give_up = ++manifest_failures_ > kMaxManifestFailures;
    if (!lost.ok() && (give_up || found.relays.empty())) return PassOver(found.version, lost);
    if (give_up) {
      return done_(
          Unavailable("cannot get its layout from %s: %s", whom, manifest.status().message()));
    }
    pause_ = After(kSearchRetryInterval, [this] { Look(); });
  };
  context_.planner.Send(&Planner::GetManifest, std::move(sources),
                        Then<ManifestRef>(std::move(on_manifest)));
}

void VersionSearch::PassOver(const wire::Version& version, const absl::Status& lost) {
  if (!query_.wants_newest()) return done_(lost);
  query_.PassOver(version, lost);
  manifest_failures_ = 0;
  Look();
}

}  // namespace rdmad
