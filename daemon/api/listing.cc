#include "daemon/api/listing.h"

#include <algorithm>
#include <map>
#include <utility>

#include "daemon/archive/archive.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/lives.h"
#include "daemon/catalog/summary.h"
#include "daemon/fabric/messages.h"
#include "daemon/pull/relays.h"

namespace rdmad::api {
namespace {

v1::VersionInfo ListVersion(const catalog::ModelView& view, const wire::Version& version,
                            uint64_t now_micros) {
  const catalog::VersionId id = catalog::IdOf(version);
  v1::VersionInfo info = catalog::Summarise(view.key, version, *view.members);
  info.set_age_seconds(catalog::SecondsSince(version.sequence(), now_micros));
  info.set_pinned(catalog::IsPinned(*view.record, id));
  info.set_over(catalog::Lives(view).IsOver(version));
  for (const pull::Relay& relay : pull::ListRelays(view, id)) info.add_relays(relay.process.node());
  for (const auto& [node, holding] : *view.holdings) {
    if (!view.members->IsGone(holding->node()) &&
        std::ranges::count(holding->fetching(), static_cast<uint64_t>(id)) > 0) {
      info.add_fetching(node);
    }
  }
  return info;
}

void ListModel(const catalog::ModelView& view, const std::vector<archive::Entry>& stored,
               uint64_t now_micros, v1::ListVersionsResponse& response) {
  std::map<catalog::VersionId, v1::VersionInfo*> kept;
  for (const wire::Version& version : view.record->versions()) {
    kept[catalog::IdOf(version)] =
        &(*response.add_versions() = ListVersion(view, version, now_micros));
  }
  for (const archive::Entry& entry : stored) {
    const std::string folder = Printable(entry.path.string());
    if (entry.is_unreadable()) {
      v1::UnreadableVersion& unreadable = *response.add_unreadable();
      metrics::SetName(view.key, *unreadable.mutable_name());
      unreadable.set_version(entry.number);
      unreadable.set_folder(folder);
      *unreadable.mutable_finding() = fabric::ToApi(Finding::Of(entry.record.status()));
    } else if (entry.published && kept.contains(entry.id)) {
      kept[entry.id]->set_folder(folder);
    }
  }
  std::map<std::pair<std::string, uint64_t>, v1::VersionInfo> retired;
  catalog::ForEachReader(view, now_micros, [&](const auto& listed, v1::VersionInfo::Reader reader) {
    if (const auto info = kept.find(catalog::VersionId{listed.version_id()}); info != kept.end()) {
      *info->second->add_readers() = std::move(reader);
    } else if (reader.connected() && reader.has_version()) {
      *retired[{listed.run(), listed.version_number()}].add_readers() = std::move(reader);
    }
  });
  for (auto& [version, info] : retired) {
    catalog::NameVersion(view.key, version.first, version.second, info);
    *response.add_retired() = std::move(info);
  }
}

}  // namespace

void ListVersions(const NodeHandle& node, const std::string& name_space, const std::string& model,
                  Reply<v1::ListVersionsResponse> reply) {
  auto list = [&node, reply = std::move(reply)](
                  const absl::StatusOr<std::vector<catalog::ModelView>>& views) mutable {
    if (!views.ok()) return reply(views.status());
    std::vector<ModelKey> models;
    for (const catalog::ModelView& view : *views) models.push_back(view.key);
    auto on_stored = [&node, listed = *views, reply = std::move(reply)](
                         absl::StatusOr<archive::Restorer::Found> stored) mutable {
      v1::ListVersionsResponse response;
      if (!stored.ok()) stored.emplace();
      for (const catalog::ModelView& view : listed) {
        ListModel(view, (*stored)[view.key], node.clock.NowMicros(), response);
        if (view.confirmed) continue;
        response.set_warning(
            Printable("This list may be out of date: " + catalog::ExplainDoubt(view)));
      }
      reply(std::move(response));
    };
    node.archive.Send(&archive::Archive::List, std::move(models),
                      Reply<archive::Restorer::Found>(std::move(on_stored)));
  };
  node.catalog.Send(&catalog::Catalog::List, name_space, model,
                    Reply<std::vector<catalog::ModelView>>(std::move(list)));
}

}  // namespace rdmad::api
