#include "daemon/push/sealed_parts.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/entries.h"

namespace rdmad::push {
namespace {

bool IsWellFormed(const wire::SealedPart& part) {
  return part.rank() >= 0 && part.rank() < part.world_size() &&
         part.world_size() <= kMaxWorldSize && part.keep() >= 1 && part.keep() <= kMaxKeep;
}

void Remove(SealedRanks& ranks, const SealedPartRef& part) {
  const auto found = ranks.present.find(part->rank());
  if (found != ranks.present.end() && found->second == part) ranks.present.erase(found);
}

}  // namespace

absl::Status HolderLeft(const wire::Process& holder, int rank) {
  return Aborted("node %s, which held rank %d, died or left before the commit",
                 Quote(holder.node()), rank);
}

std::map<int, wire::Process> LocateRanks(const catalog::ModelView& view, uint64_t life,
                                         absl::FunctionRef<bool(int)> wanted) {
  std::map<int, wire::Process> nodes;
  for (const auto& [name, roster] : view.rosters->of_trainers) {
    for (const wire::Roster::Trainer& trainer : roster->trainers()) {
      if (trainer.life() == life && wanted(trainer.rank()) &&
          view.members->IsListed(roster->node())) {
        nodes.try_emplace(trainer.rank(), roster->node());
      }
    }
  }
  return nodes;
}

std::shared_ptr<const void> SealedParts::Follow() {
  std::shared_ptr<catalog::Follower> follower = follower_.lock();
  if (follower != nullptr) return follower;
  parts_.clear();
  follower_ = follower = follow_();
  return follower;
}

std::shared_ptr<const SealedRanks> SealedParts::Track(const wire::Attempt& attempt, int rank,
                                                      int world_size) {
  for (const std::shared_ptr<SealedRanks>& ranks : ListTracked()) {
    if (catalog::SameAttempt(ranks->attempt, attempt) && ranks->world_size == world_size) {
      return ranks;
    }
  }
  const auto ranks = std::make_shared<SealedRanks>(SealedRanks{attempt, rank, world_size});
  Recount(*ranks);
  tracked_.push_back(ranks);
  return ranks;
}

bool SealedParts::Apply(const catalog::TopicNews& news) {
  const std::vector<std::shared_ptr<SealedRanks>> tracked = ListTracked();
  if (news.whole) {
    parts_.clear();
    for (const auto& ranks : tracked) ranks->present.clear();
  }
  // Remove old parts first, or a rank that was replaced would seem to have been pushed twice.
  for (const auto& [name, value] : news.values) {
    const auto before = parts_.extract(name);
    if (!before) continue;
    for (const auto& ranks : tracked) Remove(*ranks, before.mapped());
  }
  for (const auto& [name, value] : news.values) {
    const SealedPartRef part = catalog::Decode<wire::SealedPart>(value ? &*value : nullptr);
    if (part == nullptr || !IsWellFormed(*part)) continue;
    parts_[name] = part;
    for (const auto& ranks : tracked) Add(*ranks, part);
  }
  return std::ranges::any_of(
      tracked, [](const auto& ranks) { return ranks->complete() || !ranks->fault.ok(); });
}

void SealedParts::SetMembers(catalog::MembersRef members) {
  members_ = std::move(members);
  for (const std::shared_ptr<SealedRanks>& ranks : ListTracked()) Recount(*ranks);
}

std::vector<std::shared_ptr<SealedRanks>> SealedParts::ListTracked() {
  std::erase_if(tracked_, [](const auto& ranks) { return ranks.expired(); });
  return {tracked_.begin(), tracked_.end()};
}

void SealedParts::Add(SealedRanks& ranks, const SealedPartRef& part) const {
  if (part->attempt().version() == ranks.attempt.version() &&
      part->attempt().life() != ranks.attempt.life() && ranks.stranger.empty()) {
    ranks.stranger = absl::StrFormat(
        ". Node %s had a rank %d with that number, but of another job, or another life of this "
        "one; start all of a trainer's ranks together, as one user",
        Quote(part->holder().node()), part->rank());
  }
  if (!catalog::SameAttempt(part->attempt(), ranks.attempt) ||
      !members_->IsListed(part->holder())) {
    return;
  }
  if (part->world_size() != ranks.world_size) {
    return ranks.fault.Update(
        InvalidArgument("rank %d has world size %d but rank %d has %d; give every rank the same",
                        ranks.first_rank, ranks.world_size, part->rank(), part->world_size()));
  }
  if (const auto [earlier, is_new] = ranks.present.try_emplace(part->rank(), part); !is_new) {
    return ranks.fault.Update(InvalidArgument(
        "rank %d was pushed twice, on nodes %s and %s; give each process its own", part->rank(),
        Quote(earlier->second->holder().node()), Quote(part->holder().node())));
  }
  ranks.seen[part->rank()] = part->holder();
}

void SealedParts::Recount(SealedRanks& ranks) const {
  ranks.present.clear();
  if (!follower_.expired()) {  // Otherwise `parts_` may be out of date.
    for (const auto& [name, part] : parts_) Add(ranks, part);
  }
  for (const auto& [rank, holder] : ranks.seen) {
    if (members_->HasLeft(holder)) return ranks.fault.Update(HolderLeft(holder, rank));
  }
}

}  // namespace rdmad::push
