#include "daemon/catalog/summary.h"

#include <algorithm>
#include <utility>

namespace rdmad::catalog {

double SecondsSince(uint64_t then_micros, uint64_t now_micros) {
  return static_cast<double>(now_micros - std::min(then_micros, now_micros)) / 1e6;
}

void ForEachReader(const ModelView& view, uint64_t now_micros, ReaderVisitor visit) {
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

}  // namespace rdmad::catalog
