#pragma once

// How the ranks of a subscription come to install the same versions, as pure functions of their
// shared record. A version goes through three places in it:
//
//   target  Every rank is staging it. There is one at a time, so a slow group skips versions.
//   ready   Every rank has staged it. A later target replaces it, unless
//   chosen  some rank asks for it first. It is then owed to every rank, and nothing else is chosen
//           until all have taken it.
//
// Any rank may aim or choose. But a rank does not write there that it has staged or taken a
// version: it votes, and rank 0 makes the one change when its Tally has every vote. So a version
// costs the same few writes of the record in a group of any size.
//
// Applying a change twice is the same as applying it once.

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

// Whether that subscription has that rank.
bool IsMember(const wire::Group& group, int rank, uint64_t subscription);

// Starts the group over from the newest version, which the newcomer lacks. First removes the
// subscriptions that are `gone`.
absl::Status Join(wire::Group& group, const wire::Group::Member& member, int size,
                  const std::optional<std::string>& run, const std::set<uint64_t>& gone);

// The others keep what they are owed.
void Leave(wire::Group& group, uint64_t subscription);

bool MayAimAt(const wire::Group& group, const wire::Version& version);

// These two do nothing unless the group has had exactly `rounds_seen` targets, so that a late call
// cannot undo newer work. Retract drops what nobody has asked for yet, so that it pins no memory.
void AimAt(wire::Group& group, const wire::Version& version, uint64_t round, uint64_t rounds_seen);
void Retract(wire::Group& group, uint64_t rounds_seen);

// Every rank has staged that target.
void MarkReady(wire::Group& group, uint64_t round);
void DropTarget(wire::Group& group, uint64_t round);

// Drops a target that was lost with its holder, and lists it as such.
void PassOverTarget(wire::Group& group, uint64_t round);

bool MayChoose(const wire::Group& group);
void Choose(wire::Group& group);

// No rank is still owed that choice.
void EndChoice(wire::Group& group, uint64_t round);

// Copies the late ranks from `target` and `chosen`, if those rounds are still in those places.
void NoteLate(wire::Group& group, const wire::Group::Round& target,
              const wire::Group::Round& chosen);

// Which ranks the group waits for, and to do what. Empty if it waits for none.
std::string ExplainGroupWait(const wire::Group& group, int size);

}  // namespace rdmad::catalog
