#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/planner/plan.h"
#include "daemon/transfer/fetch.h"
#include "daemon/transfer/version_search.h"

namespace rdmad {

// One segment's worth of a version's pieces on their way to this node, or already here. Every
// local reader that needs one of them shares it. It is cancelled when the last lets go.
class Staging final : public Activity {
 public:
  // `pieces` are some of `plan`'s, and their holders are members or the store has them.
  Staging(const NodeContext& context, const FoundVersion& found, PlanRef plan,
          const std::vector<const Piece*>& pieces, absl::Time memory_deadline,
          ReceiveCounters& counters);

  // Null if the piece is not among these, or if this has failed.
  const StagedPiece* Find(Fingerprint piece) const;

  // Answers when every piece is in place and checked, or with the first failure.
  void WhenDone(Reply<void> reply);

  const SegmentRef& segment() const { return segment_; }
  const std::vector<std::unique_ptr<Fetch>>& fetches() const { return fetches_; }
  absl::Duration transfer_time() const { return transfer_time_; }
  std::string DescribeWait() const;

 private:
  void OnFetched(const absl::Status& result);
  void OnError(const absl::Status& error) override { Finish(error); }
  void Finish(const absl::Status& result);

  const PlanRef plan_;
  std::vector<StagedPiece> pieces_;
  absl::flat_hash_map<Fingerprint, const StagedPiece*> by_id_;
  SegmentRef segment_;
  std::vector<std::unique_ptr<Fetch>> fetches_;
  absl::Time started_;
  absl::Duration transfer_time_;
  std::optional<absl::Status> result_;
  std::vector<Reply<void>> waiters_;
};

using StagingRef = std::shared_ptr<Staging>;

}  // namespace rdmad
