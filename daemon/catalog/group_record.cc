#include "daemon/catalog/group_record.h"

#include <algorithm>
#include <climits>
#include <utility>
#include <vector>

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

// The position of `rank` among the members, or where it would be inserted.
auto SeekRank(const wire::Group& group, int rank) {
  return std::ranges::lower_bound(group.members(), rank, {}, &Member::rank);
}

std::string DescribeLate(const wire::Group::Round& round, int size) {
  if (size == 1) return FormatRanks({0});
  std::vector<int> ranks;
  for (int first = 0; const char bits : round.late()) {
    for (unsigned bit = 0; bit < CHAR_BIT; ++bit) {
      if ((static_cast<unsigned char>(bits) & (1U << bit)) != 0) {
        ranks.push_back(first + static_cast<int>(bit));
      }
    }
    first += CHAR_BIT;
  }
  return ranks.empty() ? "its ranks" : FormatRanks(ranks);
}

}  // namespace

bool IsMember(const wire::Group& group, int rank, uint64_t subscription) {
  const auto found = SeekRank(group, rank);
  return found != group.members().end() && found->subscription() == subscription;
}

absl::Status Join(wire::Group& group, const Member& member, int size,
                  const std::optional<std::string>& run, const std::set<uint64_t>& gone) {
  if (IsMember(group, member.rank(), member.subscription())) return absl::OkStatus();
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
  const auto rival = SeekRank(group, member.rank());
  if (rival != group.members().end() && rival->rank() == member.rank()) {
    return AlreadyExists(
        "it already has a rank %d, on node %s; give each process its own rank, and each replica "
        "its own group",
        member.rank(), Quote(rival->node().node()));
  }
  group.set_size(size);
  group.clear_run();
  if (run) group.set_run(*run);
  *group.add_members() = member;
  for (int i = group.members_size() - 1; i > 0 && group.members(i - 1).rank() > member.rank();
       --i) {
    group.mutable_members()->SwapElements(i - 1, i);
  }
  StartOver(group);
  return absl::OkStatus();
}

void Leave(wire::Group& group, uint64_t subscription) {
  const auto found = std::ranges::find(group.members(), subscription, &Member::subscription);
  if (found == group.members().end()) return;
  group.mutable_members()->erase(found);
  StartOver(group);
  if (group.members().empty()) group.clear_chosen();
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
}

void Retract(wire::Group& group, uint64_t rounds_seen) {
  if (group.rounds() == rounds_seen && (group.has_target() || group.has_ready())) StartOver(group);
}

void MarkReady(wire::Group& group, uint64_t round) {
  if (group.target().id() != round) return;
  group.set_staged_sequence(group.target().sequence());
  *group.mutable_ready() = group.target();
  group.mutable_ready()->clear_late();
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
}

void EndChoice(wire::Group& group, uint64_t round) {
  if (group.chosen().id() == round) group.clear_chosen();
}

void NoteLate(wire::Group& group, const wire::Group::Round& target,
              const wire::Group::Round& chosen) {
  if (group.has_target() && group.target().id() == target.id()) *group.mutable_target() = target;
  if (group.has_chosen() && group.chosen().id() == chosen.id()) *group.mutable_chosen() = chosen;
}

std::string ExplainGroupWait(const wire::Group& group, int size) {
  std::vector<int> absent;
  for (int rank = 0; rank < size && group.members_size() != size; ++rank) {
    const auto found = SeekRank(group, rank);
    if (found == group.members().end() || found->rank() != rank) absent.push_back(rank);
  }
  if (!absent.empty()) return absl::StrCat(FormatRanks(absent), " to subscribe");
  if (group.has_chosen()) {
    return absl::StrCat(DescribeLate(group.chosen(), size), " to take version ",
                        group.chosen().version_number());
  }
  if (!group.has_target()) return "";
  return absl::StrCat(DescribeLate(group.target(), size), " to stage version ",
                      group.target().version_number());
}

}  // namespace rdmad::catalog
