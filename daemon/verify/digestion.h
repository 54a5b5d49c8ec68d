#pragma once

#include <memory>
#include <vector>

#include "daemon/planner/plan.h"
#include "daemon/transfer/version_search.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {

// Answers a client's Digest. It plans as for a pull, but has the holders hash each cut where it
// lies, and adds up the results for each wanted shard.
class Digestion final : public Activity {
 public:
  Digestion(const NodeContext& context, const VersionQuery& query, const ContentId& layout,
            Reply<v1::DigestResponse> done);

 private:
  // For each of the plan's pieces, the digests of its cuts.
  using ByPiece = std::vector<std::vector<uint64_t>>;

  void MakePlan(FoundVersion found);
  void AskHolders();
  void OnAnswer(size_t first, size_t end, const absl::StatusOr<wire::Response>& response);
  void AddUp();
  void OnError(const absl::Status& error) override;

  const NodeContext& context_;
  const std::string subject_;
  Reply<v1::DigestResponse> done_;
  Timer deadline_;
  LayoutRef wants_;
  std::unique_ptr<VersionSearch> search_;
  FoundVersion found_;
  PlanRef plan_;
  ByPiece digests_;
  size_t next_piece_ = 0;
  int open_calls_ = 0;
};

}  // namespace rdmad
