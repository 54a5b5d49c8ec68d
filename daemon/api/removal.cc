#include "daemon/api/removal.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/text.h"
#include "daemon/archive/archive.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "transports/finding.h"

namespace rdmad::api {
namespace {

struct Removal {
  struct Target {
    uint64_t number = 0;
    catalog::VersionId id = {};
    bool durable = false;
  };

  // With a number, selects the latest version of that number, since a pin may have kept an earlier
  // run's too. Failing that, selects an unreadable folder of that number.
  std::vector<Target> Select(const wire::Model& record) const {
    std::vector<Target> selected;
    for (const wire::Model::Unreadable& lost : record.unreadable()) {
      if (number == lost.number())
        selected = {{lost.number(), catalog::VersionId{lost.id()}, true}};
    }
    for (const archive::Entry& entry : stored.value_or(std::vector<archive::Entry>())) {
      if (entry.is_unreadable() && number == entry.number) selected = {{entry.number, entry.id}};
    }
    for (const wire::Version& version : record.versions()) {
      const Target target = {version.number(), catalog::IdOf(version), version.durable()};
      if (!number) selected.push_back(target);
      if (number == version.number()) selected = {target};
    }
    return selected;
  }

  absl::Status operator()(wire::Model& record) const {
    const std::vector<Target> selected = Select(record);
    // Refuse, because the version would be restored from its folder unless another node deleted
    // that in time.
    if (!stored.ok() && std::ranges::any_of(selected, &Target::durable)) {
      return FailedPrecondition(
          "model %s is persisted, and node %s cannot use the store (%s); remove it on a node that "
          "can",
          Quote(model.model), Quote(node.config.name), stored.status().message());
    }
    // A job that has ended may have left folders that no catalog knows of.
    const bool in_store = stored.ok() && !stored->empty();
    if (number && !selected.empty()) {
      catalog::RemoveVersion(record, selected.front().id);
    } else if (number) {
      return NotFound("there is no %s; see `rdmactl ls`", catalog::DescribeVersion(model, *number));
    } else if (selected.empty() && !record.has_highest() && record.runs_size() <= 1 && !in_store) {
      return NotFound("there is no model %s; see `rdmactl ls`", Quote(model.model));
    } else {
      catalog::Reset(record, node.clock.NowMicros());
    }
    return absl::OkStatus();
  }

  const NodeHandle& node;
  ModelKey model;
  std::optional<uint64_t> number;
  absl::StatusOr<std::vector<archive::Entry>> stored;
};

void Purge(const Removal& removal, const wire::Model& before, Reply<v1::RemoveResponse> reply) {
  v1::RemoveResponse response;
  for (const Removal::Target& target : removal.Select(before)) response.add_removed(target.number);
  if (removal.number) {
    LogInfo("removed version %d of %s, as a client asked", *removal.number,
            catalog::DescribeForLog(removal.model));
  } else {
    LogInfo("removed %s, as a client asked, with its versions [%s]",
            catalog::DescribeForLog(removal.model), absl::StrJoin(response.removed(), ", "));
  }
  auto on_purged = [response, reply = std::move(reply)](const absl::Status& purged) mutable {
    if (purged.ok()) return reply(response);
    reply(Unavailable("it can no longer be pulled, but is still in the store: %s",
                      Finding::Of(purged).ToString()));
  };
  auto purge = [&node = removal.node, model = removal.model,
                on_purged = std::move(on_purged)](const absl::Status&) mutable {
    node.archive.Send(&archive::Archive::Purge, model, Reply<void>(std::move(on_purged)));
  };
  removal.node.catalog.Send(&catalog::Catalog::SaveRemovals, Reply<void>(std::move(purge)));
}

void Apply(const Removal& removal, Reply<v1::RemoveResponse> reply) {
  auto on_applied = [removal, reply = std::move(reply)](
                        const absl::StatusOr<catalog::ModelRecord>& before) mutable {
    before.ok() ? Purge(removal, **before, std::move(reply)) : reply(before.status());
  };
  // Reading first brings the mirror up to date, so that "there is no such version" is true.
  auto update = [removal, on_applied = std::move(on_applied)](const auto&) mutable {
    removal.node.catalog.Send(&catalog::Catalog::Update, removal.model,
                              catalog::Catalog::Change(removal),
                              removal.node.runtime.Now() + catalog::kSessionLifetime,
                              Reply<catalog::ModelRecord>(std::move(on_applied)));
  };
  removal.node.catalog.Send(&catalog::Catalog::Read, removal.model,
                            Reply<catalog::ModelView>(std::move(update)));
}

}  // namespace

void Remove(const NodeHandle& node, const ModelKey& model, std::optional<uint64_t> version,
            Reply<v1::RemoveResponse> reply) {
  auto on_listed = [&node, model, version, reply = std::move(reply)](
                       const absl::StatusOr<archive::Restorer::Found>& found) mutable {
    using Stored = absl::StatusOr<std::vector<archive::Entry>>;
    Apply({node, model, version, found.ok() ? Stored(found->at(model)) : Stored(found.status())},
          std::move(reply));
  };
  node.archive.Send(&archive::Archive::List, std::vector{model},
                    Reply<archive::Restorer::Found>(std::move(on_listed)));
}

}  // namespace rdmad::api
