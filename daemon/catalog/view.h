#pragma once

// Immutable snapshots of the catalog, as other actors receive them.

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "daemon/catalog/model_record.h"

namespace rdmad {

struct Members {
  std::map<std::string, wire::Member> by_name;

  // False around a catalog outage. A node is then listed if it was before, and one that is not
  // listed may still be on its way back.
  bool settled = false;

  // Null if that life of the daemon is not a member.
  const wire::Member* Find(const wire::Process& process) const {
    const auto found = by_name.find(process.node());
    const bool same_life =
        found != by_name.end() && found->second.process().incarnation() == process.incarnation();
    return same_life ? &found->second : nullptr;
  }

  bool IsGone(const wire::Process& process) const { return settled && Find(process) == nullptr; }
};

using MembersRef = std::shared_ptr<const Members>;

using HoldingsByNode = std::map<std::string, std::shared_ptr<const wire::Holding>>;
using RostersByNode = std::map<std::string, std::shared_ptr<const wire::Roster>>;

struct ModelView {
  ModelKey key;
  ModelRecord record = std::make_shared<wire::Model>();
  ModelRecord followed;  // If `record` is a group's: its model's, as of the same moment.
  std::map<uint64_t, std::shared_ptr<const wire::SealedPart>> sealed_parts;          // By ID.
  std::shared_ptr<const RostersByNode> rosters = std::make_shared<RostersByNode>();  // The model's.
  MembersRef members;
  absl::Status catalog;  // Why this may be out of date, if it may.

  // After the catalog restarts, a group's record may lack a version that one rank has taken, if
  // only that rank's node heard of it. Until all its ranks' nodes are back, the record therefore
  // takes no change but a change of members (CURRENT).
  bool awaits_ranks = false;

  uint64_t serial = 0;  // Grows with every change to the above.

  // This changes with every pull in the cluster, so only those who ask are told when it does.
  std::shared_ptr<const HoldingsByNode> holdings = std::make_shared<HoldingsByNode>();

  const wire::Model& model() const { return followed != nullptr ? *followed : *record; }
};

}  // namespace rdmad
