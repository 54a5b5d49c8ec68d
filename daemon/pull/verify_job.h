#pragma once

#include <memory>
#include <vector>

#include "daemon/plan/plan.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/version_search.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// Answers a client's Digest. It plans as for a pull, but has the holders hash each cut where it
// lies, and adds up the results for each wanted shard.
class VerifyJob final : public Activity {
 public:
  VerifyJob(const Dependencies& deps, const VersionQuery& query, const plan::ContentId& layout,
            Reply<v1::DigestResponse> done);

 private:
  // For each of the plan's pieces, the digests of its cuts.
  using ByPiece = std::vector<std::vector<uint64_t>>;

  void MakePlan(FoundVersion found);
  void AskHolders();
  void OnAnswer(size_t first, size_t end, const absl::StatusOr<wire::Response>& response);
  void AddUp();
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  const std::string subject_;
  Reply<v1::DigestResponse> done_;
  Timer deadline_;
  plan::LayoutRef wants_;
  std::unique_ptr<VersionSearch> search_;
  FoundVersion found_;
  plan::PlanRef plan_;
  ByPiece digests_;
  size_t next_piece_ = 0;
  int open_calls_ = 0;
};

}  // namespace rdmad::pull
