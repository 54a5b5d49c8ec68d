#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/catalog/follower.h"
#include "daemon/catalog/view.h"

namespace rdmad::push {

using SealedPartRef = std::shared_ptr<const wire::SealedPart>;

// The ranks of one attempt that have sealed. This node's sealed pushes of that attempt share it.
struct SealedRanks {
  wire::Attempt attempt;
  int first_rank = 0;  // The first rank on this node to seal, and its world size.
  int world_size = 0;

  std::map<int, SealedPartRef> present;  // The parts whose holders are members.
  std::map<int, wire::Process> seen;     // The holder of every rank that was ever present.
  std::string stranger;  // For a timeout's message: a rank that was seen, but is of another life.
  absl::Status fault;    // Why the attempt can never commit.

  bool complete() const { return std::cmp_equal(present.size(), world_size); }
};

absl::Status HolderLeft(const wire::Process& holder, int rank);

// Finds the node of each `wanted` rank of a life, for the ranks that have begun a push.
std::map<int, wire::Process> LocateRanks(const catalog::ModelView& view, uint64_t life,
                                         absl::FunctionRef<bool(int)> wanted);

// One model's sealed parts, on all nodes. A change to one part costs the same for any world size.
class SealedParts {
 public:
  // `follow` creates the Follower whose news goes to Apply.
  SealedParts(catalog::MembersRef members,
              std::function<std::shared_ptr<catalog::Follower>()> follow)
      : members_(std::move(members)), follow_(std::move(follow)) {}

  // News comes for as long as anyone holds the result.
  std::shared_ptr<const void> Follow();

  // The result is kept up to date for as long as anyone holds it.
  std::shared_ptr<const SealedRanks> Track(const wire::Attempt& attempt, int rank, int world_size);

  // Takes news of the model's topic of parts. Returns whether an attempt can now be decided.
  bool Apply(const catalog::TopicNews& news);

  void SetMembers(catalog::MembersRef members);

  // These list the holder of every rank that is present.
  const catalog::Members& members() const { return *members_; }

 private:
  std::vector<std::shared_ptr<SealedRanks>> ListTracked();
  void Add(SealedRanks& ranks, const SealedPartRef& part) const;
  void Recount(SealedRanks& ranks) const;

  catalog::MembersRef members_;
  const std::function<std::shared_ptr<catalog::Follower>()> follow_;
  std::weak_ptr<catalog::Follower> follower_;
  std::map<std::string, SealedPartRef> parts_;  // By their names in the topic.
  std::vector<std::weak_ptr<SealedRanks>> tracked_;
};

}  // namespace rdmad::push
