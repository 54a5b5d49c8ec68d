#include "daemon/listing.h"

#include <algorithm>
#include <map>
#include <utility>

#include "daemon/catalog/catalog.h"
#include "daemon/catalog/lives.h"
#include "daemon/disk/archive.h"
#include "daemon/fabric/messages.h"
#include "daemon/relay/relays.h"

namespace rdmad {
namespace {

double SecondsSince(uint64_t then_micros, uint64_t now_micros) {
  return static_cast<double>(now_micros - std::min(then_micros, now_micros)) / 1e6;
}

// Calls `visit(listed, reader)` for each reader on a node that is still there.
template <typename Visit>
void ForEachReader(const ModelView& view, uint64_t now_micros, Visit visit) {
  for (const auto& [node, holding] : *view.holdings) {
    if (view.members->IsGone(holding->node())) continue;
    for (const wire::Holding::Reader& listed : holding->readers()) {
      v1::VersionInfo::Reader reader;
      reader.set_node(node);
      reader.set_client(listed.client());
      reader.set_group(listed.group());
      reader.set_rank(listed.rank());
      reader.set_size(listed.size());
      reader.set_connected(listed.connected());
      if (listed.version_id() != 0) {
        reader.set_run(listed.run());
        reader.set_version(listed.version_number());
        reader.set_age_seconds(SecondsSince(listed.installed_micros(), now_micros));
      }
      visit(listed, std::move(reader));
    }
  }
}

void NameVersion(const ModelKey& model, const std::string& run, uint64_t number,
                 v1::VersionInfo& info) {
  info.set_name_space(model.name_space);
  info.set_model(model.model);
  info.set_run(run);
  info.set_version(number);
}

v1::VersionInfo ListVersion(const ModelView& view, const wire::Version& version,
                            uint64_t now_micros) {
  const VersionId id = IdOf(version);
  v1::VersionInfo info = Summarise(view.key, version, *view.members);
  info.set_age_seconds(SecondsSince(version.sequence(), now_micros));
  info.set_pinned(IsPinned(*view.record, id));
  info.set_over(Lives(view).IsOver(version));
  for (const Relay& relay : ListRelays(view, id)) info.add_relays(relay.process.node());
  for (const auto& [node, holding] : *view.holdings) {
    if (!view.members->IsGone(holding->node()) &&
        std::ranges::count(holding->fetching(), static_cast<uint64_t>(id)) > 0) {
      info.add_fetching(node);
    }
  }
  return info;
}

void ListModel(const ModelView& view, const std::vector<disk::Entry>& stored, uint64_t now_micros,
               v1::ListVersionsResponse& response) {
  std::map<VersionId, v1::VersionInfo*> kept;
  for (const wire::Version& version : view.record->versions()) {
    kept[IdOf(version)] = &(*response.add_versions() = ListVersion(view, version, now_micros));
  }
  for (const disk::Entry& entry : stored) {
    const std::string folder = Printable(entry.path.string());
    if (entry.is_unreadable()) {
      v1::UnreadableVersion& unreadable = *response.add_unreadable();
      SetName(view.key, *unreadable.mutable_name());
      unreadable.set_version(entry.number);
      unreadable.set_folder(folder);
      *unreadable.mutable_finding() = ToApi(Finding::Of(entry.record.status()));
    } else if (entry.published && kept.contains(entry.id)) {
      kept[entry.id]->set_folder(folder);
    }
  }
  std::map<std::pair<std::string, uint64_t>, v1::VersionInfo> retired;
  ForEachReader(view, now_micros, [&](const auto& listed, v1::VersionInfo::Reader reader) {
    if (const auto info = kept.find(VersionId{listed.version_id()}); info != kept.end()) {
      *info->second->add_readers() = std::move(reader);
    } else if (reader.connected() && reader.has_version()) {
      *retired[{listed.run(), listed.version_number()}].add_readers() = std::move(reader);
    }
  });
  for (auto& [version, info] : retired) {
    NameVersion(view.key, version.first, version.second, info);
    *response.add_retired() = std::move(info);
  }
}

}  // namespace

v1::VersionInfo Summarise(const ModelKey& model, const wire::Version& version,
                          const Members& members) {
  v1::VersionInfo info;
  NameVersion(model, version.run(), version.number(), info);
  info.set_tensors(version.tensors());
  info.set_bytes(version.bytes());
  info.set_world_size(version.parts_size());
  for (const wire::Process& holder : version.holders()) {
    if (!members.IsGone(holder) && !IsOnlyInStore(version)) info.add_nodes(holder.node());
  }
  return info;
}

std::vector<v1::VersionInfo::Reader> ListReaders(const ModelView& view, uint64_t now_micros) {
  std::vector<v1::VersionInfo::Reader> readers;
  ForEachReader(view, now_micros, [&](const auto&, v1::VersionInfo::Reader reader) {
    if (reader.connected()) readers.push_back(std::move(reader));
  });
  return readers;
}

void ListVersions(const NodeContext& node, const std::string& name_space, const std::string& model,
                  Reply<v1::ListVersionsResponse> reply) {
  auto list = [&node, reply = std::move(reply)](
                  const absl::StatusOr<std::vector<ModelView>>& views) mutable {
    if (!views.ok()) return reply(views.status());
    std::vector<ModelKey> models;
    for (const ModelView& view : *views) models.push_back(view.key);
    auto on_stored = [&node, listed = *views,
                      reply = std::move(reply)](absl::StatusOr<Restorer::Found> stored) mutable {
      v1::ListVersionsResponse response;
      if (!stored.ok()) stored.emplace();
      for (const ModelView& view : listed) {
        ListModel(view, (*stored)[view.key], node.WallMicros(), response);
        if (view.confirmed) continue;
        response.set_warning(Printable("This list may be out of date: " + ExplainDoubt(view)));
      }
      reply(std::move(response));
    };
    node.archive.Send(&Archive::List, std::move(models),
                      Reply<Restorer::Found>(std::move(on_stored)));
  };
  node.catalog.Send(&Catalog::List, name_space, model,
                    Reply<std::vector<ModelView>>(std::move(list)));
}

}  // namespace rdmad
