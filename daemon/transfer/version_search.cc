#include "daemon/transfer/version_search.h"

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/planner/planner.h"

namespace rdmad {
namespace {

constexpr int kMaxManifestFailures = 5;
constexpr absl::Duration kRetryInterval = absl::Milliseconds(200);

}  // namespace

std::string VersionQuery::Describe() const {
  return version ? DescribeVersion(model, *version) : "model " + Quote(model.model);
}

absl::Status FoundVersion::Lost(const wire::Process& holder) {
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
  pause_ = After(kRetryInterval, [this] { Look(); });  // The catalog actor restarted.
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
  GetManifest({query_.model, **version, view.members});
}

void VersionSearch::WaitForChange(const ModelView& view, absl::string_view why) {
  waiting_for_ = std::string(why);
  context_.catalog.Send(&Catalog::NextChange, query_.model, view.serial,
                        Then<ModelView>([this](const auto& next) { OnView(next); }));
}

void VersionSearch::GetManifest(FoundVersion found) {
  // Any live holder of a rank with that layout will do, and this node best of all.
  std::map<uint32_t, std::string> addresses;
  absl::Status lost;
  std::vector<std::string> asked;
  for (int rank = 0; rank < found.version.parts_size(); ++rank) {
    const wire::Process& holder = found.HolderOf(rank);
    const uint32_t layout = found.version.parts(rank).layout();
    const wire::Member* member = found.members->Find(holder);
    if (context_.IsSelf(holder)) {
      addresses[layout] = "";
    } else if (member == nullptr) {
      lost.Update(FoundVersion::Lost(holder));
    } else if (addresses.try_emplace(layout, member->address()).second) {
      asked.push_back(Quote(holder.node()));
    }
  }
  std::vector<LayoutSource> sources;
  for (const wire::Version::Part& part : found.version.parts()) {
    sources.push_back(
        {found.version.layouts(static_cast<int>(part.layout())), addresses[part.layout()]});
  }

  const std::string whom = asked.empty() ? "this node" : "node " + ListSome(asked);
  waiting_for_ = absl::StrCat(whom, " has not delivered its layout");
  auto on_manifest = [this, found = std::move(found), lost,
                      whom](absl::StatusOr<ManifestRef> manifest) mutable {
    if (manifest.ok()) {
      found.manifest = *std::move(manifest);
      return done_(std::move(found));
    }
    if (!lost.ok()) return done_(lost);
    if (++manifest_failures_ > kMaxManifestFailures) {
      return done_(
          Unavailable("cannot get its layout from %s: %s", whom, manifest.status().message()));
    }
    pause_ = After(kRetryInterval, [this] { Look(); });
  };
  context_.planner.Send(&Planner::GetManifest, std::move(sources),
                        Then<ManifestRef>(std::move(on_manifest)));
}

}  // namespace rdmad
