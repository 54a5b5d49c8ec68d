#pragma once

// Immutable snapshots of the catalog, as other actors receive them.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

struct Members {
  std::map<std::string, wire::Member> by_name;

  // Holders that have lost the catalog, but that still answer this node.
  std::map<std::string, wire::Member> strays;

  // False during and just after a catalog outage. Nodes that were listed before then stay listed,
  // and an unlisted node may still be on its way back.
  bool settled = false;

  uint64_t catalog = 0;  // New whenever the catalog has lost its contents.

  // Null unless that incarnation of the daemon is a member or a stray.
  const wire::Member* Find(const wire::Process& process) const {
    const wire::Member* member = FindIn(by_name, process);
    return member != nullptr ? member : FindIn(strays, process);
  }

  bool IsListed(const wire::Process& process) const { return FindIn(by_name, process) != nullptr; }

  // The process can take part in no decision, though it may still be a stray.
  bool HasLeft(const wire::Process& process) const { return settled && !IsListed(process); }

  // The process has left, and cannot be read from either.
  bool IsGone(const wire::Process& process) const { return settled && Find(process) == nullptr; }

 private:
  static const wire::Member* FindIn(const std::map<std::string, wire::Member>& members,
                                    const wire::Process& process) {
    const auto found = members.find(process.node());
    const bool same_life =
        found != members.end() && found->second.process().incarnation() == process.incarnation();
    return same_life ? &found->second : nullptr;
  }
};

using MembersRef = std::shared_ptr<const Members>;

using HoldingsByNode = std::map<std::string, std::shared_ptr<const wire::Holding>>;
using RostersByNode = std::map<std::string, std::shared_ptr<const wire::Roster>>;

// The rosters of one model.
struct Rosters {
  explicit Rosters(RostersByNode by_node = {}) : all(std::move(by_node)) {
    for (const auto& [node, roster] : all) {
      if (!roster->trainers().empty() || !roster->news().empty()) of_trainers[node] = roster;
    }
  }

  RostersByNode all;
  // The rosters that have a trainer, or news of a life. While a trainer lives, a pull reads only
  // these.
  RostersByNode of_trainers;
};

using RostersRef = std::shared_ptr<const Rosters>;

// One model's state in the catalog. Copying a view costs the same for a model of any size.
struct ModelView {
  ModelKey key;
  ModelRecord record = std::make_shared<wire::Model>();
  ModelRecord followed;  // If `record` is a group's, the model's record at the same moment.
  RostersRef rosters = std::make_shared<Rosters>();  // The model's.
  MembersRef members;
  absl::Status catalog;  // An error if the view may be out of date, with the reason.

  // Whether the view has every commit that was reported before the view was requested.
  bool confirmed = false;

  // After the catalog restarts, a group's record may lack a version that one rank has taken, if
  // only that rank's node heard of it. So until all the ranks' nodes are back, this is set, and the
  // record accepts only changes of members (CURRENT).
  bool awaits_ranks = false;

  uint64_t serial = 0;  // Grows with every change to the above.
  // An error if this node has never joined, because the catalog belongs to another user. Waiting
  // would not help.
  absl::Status shut_out;

  // Holdings change with every pull in the cluster, so this is empty unless they were asked for.
  std::shared_ptr<const HoldingsByNode> holdings = std::make_shared<HoldingsByNode>();

  const wire::Model& model() const { return followed != nullptr ? *followed : *record; }
};

// Why a view is not confirmed.
inline std::string ExplainDoubt(const ModelView& view) {
  if (!view.catalog.ok()) return std::string(view.catalog.message());
  return view.members->settled ? "the catalog is slow to answer"
                               : "other nodes are still joining the catalog";
}

}  // namespace rdmad::catalog
