#include "daemon/removal.h"

#include <utility>

#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/disk/archive.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

// With a number, that is the latest version under it. A pin may have kept an earlier run's.
std::vector<const wire::Version*> Select(const wire::Model& record,
                                         std::optional<uint64_t> number) {
  std::vector<const wire::Version*> selected;
  for (const wire::Version& version : record.versions()) {
    if (!number) selected.push_back(&version);
    if (number == version.number()) selected = {&version};
  }
  return selected;
}

struct Removal {
  const NodeContext& node;
  ModelKey model;
  std::optional<uint64_t> number;
  bool in_store = false;  // A job that has ended may have left folders that no catalog knows of.

  absl::Status operator()(wire::Model& record) const {
    const std::vector<const wire::Version*> selected = Select(record, number);
    if (number && !selected.empty()) {
      RemoveVersion(record, IdOf(*selected.front()));
    } else if (number) {
      return NotFound("there is no %s; see `rdmactl ls`", DescribeVersion(model, *number));
    } else if (selected.empty() && !record.has_highest() && record.runs_size() <= 1 && !in_store) {
      return NotFound("there is no model %s; see `rdmactl ls`", Quote(model.model));
    } else {
      Reset(record, node.WallMicros());
    }
    return absl::OkStatus();
  }
};

void Purge(const Removal& removal, const wire::Model& before, Reply<v1::RemoveResponse> reply) {
  v1::RemoveResponse response;
  for (const wire::Version* version : Select(before, removal.number))
    response.add_removed(version->number());
  auto on_purged = [response, reply = std::move(reply)](const absl::Status& purged) mutable {
    if (purged.ok()) return reply(response);
    reply(Unavailable("it can no longer be pulled, but is still in the store: %s",
                      Finding::Of(purged).ToString()));
  };
  removal.node.archive.Send(&Archive::Purge, removal.model, Reply<void>(std::move(on_purged)));
}

void Apply(const Removal& removal, Reply<v1::RemoveResponse> reply) {
  auto on_applied = [removal,
                     reply = std::move(reply)](const absl::StatusOr<ModelRecord>& before) mutable {
    before.ok() ? Purge(removal, **before, std::move(reply)) : reply(before.status());
  };
  // Reading first brings the mirror up to date, so that "there is no such version" is true.
  auto update = [removal, on_applied = std::move(on_applied)](const auto&) mutable {
    removal.node.catalog.Send(&Catalog::Update, removal.model, Catalog::Change(removal),
                              removal.node.runtime.Now() + kSessionLifetime,
                              Reply<ModelRecord>(std::move(on_applied)));
  };
  removal.node.catalog.Send(&Catalog::Read, removal.model, Reply<ModelView>(std::move(update)));
}

}  // namespace

void Remove(const NodeContext& node, const ModelKey& model, std::optional<uint64_t> version,
            Reply<v1::RemoveResponse> reply) {
  auto on_looked = [&node, model, version,
                    reply = std::move(reply)](const absl::StatusOr<bool>& in_store) mutable {
    Apply({node, model, version, in_store.value_or(false)}, std::move(reply));
  };
  node.archive.Send(&Archive::HasFolders, model, Reply<bool>(std::move(on_looked)));
}

}  // namespace rdmad
