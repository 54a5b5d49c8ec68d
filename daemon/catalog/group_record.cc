#include "daemon/catalog/group_record.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/limits.h"

namespace rdmad::catalog {
namespace {

using Member = wire::Group::Member;

void StartOver(wire::Group& group) {
  group.clear_target();
  group.clear_ready();
  group.clear_last_target();
  group.clear_lost();
  group.clear_staged_sequence();
}

void EndChoiceIfTaken(wire::Group& group) {
  if (std::ranges::none_of(group.members(), &Member::owed)) group.clear_chosen();
}

std::vector<int> RanksWhere(const wire::Group& group, absl::FunctionRef<bool(const Member&)> test) {
  std::vector<int> ranks;
  for (const Member& member : group.members()) {
    if (test(member)) ranks.push_back(member.rank());
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

const Member* FindMember(const wire::Group& group, uint64_t subscription) {
  const auto found = std::ranges::find(group.members(), subscription, &Member::subscription);
  return found == group.members().end() ? nullptr : &*found;
}

absl::Status Join(wire::Group& group, const Member& member, int size,
                  const std::optional<std::string>& run, const std::set<uint64_t>& gone) {
  if (FindMember(group, member.subscription()) != nullptr) return absl::OkStatus();
  for (const uint64_t subscription : gone) Leave(group, subscription);
  if (!group.members().empty() && group.size() != size) {
    return InvalidArgument(
        "its other ranks gave the size %d, not %d; give every rank the same, and each replica its "
        "own group",
        group.size(), size);
  }
  if (!group.members().empty() &&
      run != (group.has_run() ? std::optional(group.run()) : std::nullopt)) {
    return InvalidArgument("its other ranks follow %s; give every rank the same (run=, RDMAD_RUN)",
                           group.has_run() ? "only " + DescribeRun(group.run()) : "any run");
  }
  const auto rival = std::ranges::find(group.members(), member.rank(), &Member::rank);
  if (rival != group.members().end()) {
    return AlreadyExists(
        "it already has a rank %d, on node %s; give each process its own rank, and each replica "
        "its own group",
        member.rank(), Quote(rival->node().node()));
  }
  group.set_size(size);
  group.clear_run();
  if (run) group.set_run(*run);
  *group.add_members() = member;
  StartOver(group);
  return absl::OkStatus();
}

void Leave(wire::Group& group, uint64_t subscription) {
  const auto found = std::ranges::find(group.members(), subscription, &Member::subscription);
  if (found == group.members().end()) return;
  group.mutable_members()->erase(found);
  StartOver(group);
  EndChoiceIfTaken(group);
}

bool MayAimAt(const wire::Group& group, const wire::Version& version) {
  return group.members_size() == group.size() && !group.has_target() &&
         VersionId{group.last_target()} != IdOf(version);
}

void AimAt(wire::Group& group, const wire::Version& version, uint64_t round, uint64_t rounds_seen) {
  if (group.rounds() != rounds_seen || !MayAimAt(group, version)) return;
  group.set_rounds(rounds_seen + 1);
  group.set_last_target(static_cast<uint64_t>(IdOf(version)));
  wire::Group::Round& target = *group.mutable_target();
  target.set_id(round);
  target.set_version_id(group.last_target());
  target.set_version_number(version.number());
  target.set_run(version.run());
  target.set_sequence(version.sequence());
  for (Member& member : *group.mutable_members()) member.set_staged(false);
}

void Retract(wire::Group& group, uint64_t rounds_seen) {
  if (group.rounds() == rounds_seen && (group.has_target() || group.has_ready())) StartOver(group);
}

void MarkStaged(wire::Group& group, uint64_t subscription, uint64_t round) {
  if (group.target().id() != round) return;
  for (Member& member : *group.mutable_members()) {
    if (member.subscription() == subscription) member.set_staged(true);
  }
  if (!std::ranges::all_of(group.members(), &Member::staged)) return;
  group.set_staged_sequence(group.target().sequence());
  *group.mutable_ready() = group.target();
  group.clear_target();
}

void DropTarget(wire::Group& group, uint64_t round) {
  if (group.target().id() == round) group.clear_target();
}

void PassOverTarget(wire::Group& group, uint64_t round) {
  if (group.target().id() != round) return;
  if (group.lost_size() >= kMaxKeep) group.mutable_lost()->erase(group.lost().begin());
  group.add_lost(group.target().version_id());
  group.clear_target();
}

bool MayChoose(const wire::Group& group) { return group.has_ready() && !group.has_chosen(); }

void Choose(wire::Group& group) {
  if (!MayChoose(group)) return;
  *group.mutable_chosen() = group.ready();
  group.clear_ready();
  for (Member& member : *group.mutable_members()) member.set_owed(true);
}

void MarkTaken(wire::Group& group, uint64_t subscription, uint64_t round) {
  if (group.chosen().id() != round) return;
  for (Member& member : *group.mutable_members()) {
    if (member.subscription() == subscription) member.set_owed(false);
  }
  EndChoiceIfTaken(group);
}

std::string ExplainGroupWait(const wire::Group& group, int size) {
  const std::vector<int> present = RanksWhere(group, [](const Member&) { return true; });
  std::vector<int> absent;
  for (int rank = 0; rank < size; ++rank) {
    if (!std::ranges::binary_search(present, rank)) absent.push_back(rank);
  }
  if (!absent.empty()) return absl::StrCat(FormatRanks(absent), " to subscribe");
  if (group.has_chosen()) {
    return absl::StrCat(FormatRanks(RanksWhere(group, &Member::owed)), " to take version ",
                        group.chosen().version_number());
  }
  if (!group.has_target()) return "";
  return absl::StrCat(FormatRanks(RanksWhere(group, [](const Member& m) { return !m.staged(); })),
                      " to stage version ", group.target().version_number());
}

}  // namespace rdmad::catalog
