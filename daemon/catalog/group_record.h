#pragma once

// How the ranks of a subscription agree on which versions to install, as pure functions of their
// shared record. A version passes through three fields of the record:
//
//   target  Every rank is staging it. There is one target at a time, so a slow group skips
//           versions.
//   ready   Every rank has staged it. The next target replaces it, unless it is chosen first.
//   chosen  Some rank has asked for it. It is now owed to every rank, and no other version is
//           chosen until all have taken it.
//
// One version's passage is a *round*. Any rank may set the target or choose. But a rank does not
// record that it has staged or taken a version. It writes a vote, and rank 0 changes the record
// once its Tally has every vote. So a version costs the same few writes of the record in a group of
// any size.
//
// Applying a change twice is the same as applying it once.

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

// Whether `subscription` holds `rank` in the group.
bool IsMember(const wire::Group& group, int rank, uint64_t subscription);

// Removes the subscriptions that are `gone`, and adds `member`. The group then starts over from the
// newest version, since the newcomer has staged nothing.
absl::Status Join(wire::Group& group, const wire::Group::Member& member, int size,
                  const std::optional<std::string>& run, const std::set<uint64_t>& gone);

// The other ranks are still owed the chosen version.
void Leave(wire::Group& group, uint64_t subscription);

bool MayAimAt(const wire::Group& group, const wire::Version& version);

// Makes `version` the target. Does nothing unless the group has had exactly `rounds_seen` targets,
// so that a late call cannot undo newer work.
void AimAt(wire::Group& group, const wire::Version& version, uint64_t round, uint64_t rounds_seen);
// Drops the target and the ready version, which nobody has asked for, so that they pin no memory.
// `rounds_seen` is as for AimAt.
void Retract(wire::Group& group, uint64_t rounds_seen);

// Call once every rank has staged the target of `round`.
void MarkReady(wire::Group& group, uint64_t round);
void DropTarget(wire::Group& group, uint64_t round);

// Drops a target whose holder was lost, and adds it to the group's `lost` list.
void PassOverTarget(wire::Group& group, uint64_t round);

bool MayChoose(const wire::Group& group);
void Choose(wire::Group& group);

// Call once every rank has taken the chosen version of `round`.
void EndChoice(wire::Group& group, uint64_t round);

// Copies the late ranks from `target` and `chosen`, if those rounds are still the group's target
// and chosen rounds.
void NoteLate(wire::Group& group, const wire::Group::Round& target,
              const wire::Group::Round& chosen);

// Which ranks the group waits for, and to do what. Empty if it waits for none.
std::string ExplainGroupWait(const wire::Group& group, int size);

}  // namespace rdmad::catalog
