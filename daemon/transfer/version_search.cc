#include "daemon/transfer/version_search.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/disk/archive.h"
#include "daemon/planner/planner.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

constexpr int kMaxManifestFailures = 5;
constexpr absl::Duration kSearchRetryInterval = absl::Milliseconds(200);

}  // namespace

std::string VersionQuery::Describe() const {
  return version ? DescribeVersion(model, *version) : "model " + Quote(model.model);
}

std::string FoundVersion::RelayAddress(const NodeContext& context) const {
  return relays.empty() || context.IsSelf(relays.front().process) ? "" : relays.front().address;
}

std::string FoundVersion::MetadataAddress(const NodeContext& context) const {
  if (context.IsSelf(HolderOf(0))) return {};
  const wire::Member* member = members->Find(HolderOf(0));
  return member != nullptr ? member->address() : RelayAddress(context);
}

absl::Status FoundVersion::Lost(const wire::Process& holder) const {
  if (!in_store.ok() && !absl::IsNotFound(in_store)) {
    return {in_store.code(),
            absl::StrCat("only the store has it, and ", Finding::Of(in_store).ToString())};
  }
  return Unavailable("node %s, which held it, has died, restarted or left; push a new version",
                     Quote(holder.node()));
}

VersionSearch::VersionSearch(const NodeContext& context, VersionQuery query,
                             Reply<FoundVersion> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      query_(std::move(query)),
      done_(std::move(done)) {
  Look();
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
  const absl::StatusOr<const wire::Version*> version =
      query_.id ? FindVersion(*view.record, *query_.id)
                : FindVersion(*view.record, query_.version, query_.run);
  if (!version.ok()) return done_(version.status());
  if (*version == nullptr) {
    if (query_.id) return done_(NotFound("it has been retired or removed"));
    return WaitForChange(view, view.catalog.ok() ? ExplainAbsence(*view.record, query_.version)
                                                 : view.catalog.message());
  }
  for (const wire::Process& holder : (*version)->holders()) {
    if (!view.members->settled && view.members->Find(holder) == nullptr) {
      return WaitForChange(view, absl::StrCat("node ", Quote(holder.node()), " has not rejoined"));
    }
  }
  FoundVersion found = {query_.model, **version, view.members};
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
    if (source.address.empty() || try_relay) source.address = found.RelayAddress(context_);
  }

  const std::string whom = asked.empty() ? "this node" : "node " + ListSome(asked);
  waiting_for_ = absl::StrCat(whom, " has not delivered its layout");
  auto on_manifest = [this, found = std::move(found), lost,
                      whom](absl::StatusOr<ManifestRef> manifest) mutable {
    if (manifest.ok()) {
      found.manifest = *std::move(manifest);
      return done_(std::move(found));
    }
    const bool give_up = ++manifest_failures_ > kMaxManifestFailures;
    if (!lost.ok() && (give_up || found.relays.empty())) return done_(lost);
    if (give_up) {
      return done_(
          Unavailable("cannot get its layout from %s: %s", whom, manifest.status().message()));
    }
    pause_ = After(kSearchRetryInterval, [this] { Look(); });
  };
  context_.planner.Send(&Planner::GetManifest, std::move(sources),
                        Then<ManifestRef>(std::move(on_manifest)));
}

}  // namespace rdmad
