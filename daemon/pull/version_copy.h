#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/plan/plan.h"
#include "daemon/pull/copy_layout.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/local_gather.h"
#include "daemon/pull/peer_fetch.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// One buffer of a version's pieces, which are on their way to this node or already here. Every
// local reader that needs any of the pieces shares the copy. It is cancelled when the last
// reference goes.
class VersionCopy final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    plan::PlanRef plan;
    uint64_t signature = 0;  // Of all the plan's pieces.
    std::string gpu;         // The GPU of the reader `client`. Empty if it has none.
    SessionId client = {};
    absl::Time memory_deadline;
  };

  VersionCopy(const Dependencies& deps, Spec spec, CopyLayout::NewCopy layout, Receiver& receiver);
  ~VersionCopy() override { table_->Withdraw(); }

  // Null if the copy does not include the piece, has failed, or has been found damaged.
  const engine::StagedPiece* Find(Fingerprint piece) const { return table_->Find(piece); }

  // Answers when every piece is in place and checked, or with the first failure.
  void WhenDone(Reply<void> reply);

  bool HasRelayable() const;

  // The pieces that have arrived and can be relayed. The pointers last as long as plan().
  std::vector<const plan::Piece*> ListRelayable() const;

  bool done() const { return result_.has_value(); }
  const FoundVersion& found() const { return *found_; }
  std::shared_ptr<const wire::Version> version() const { return {found_, &found_->version}; }
  const plan::PlanRef& plan() const { return plan_; }
  const engine::PieceTableRef& table() const { return table_; }
  uint64_t signature() const { return signature_; }
  const memory::BufferRef& buffer() const { return buffer_; }  // Null until it has memory.
  const std::vector<v1::Route>& routes() const { return routes_; }
  const std::optional<Finding>& host_staging() const { return host_staging_; }
  absl::Duration transfer_time() const { return transfer_time_; }
  std::string DescribeWait() const;

 private:
  void KeepMetadata();
  void Start(memory::Lent lent);
  void OnSourceDone(const absl::Status& result);
  void OnError(const absl::Status& error) override { Finish(error); }
  void Finish(const absl::Status& result);

  const Dependencies& deps_;
  // `found_` and `metadata_` keep the version's documents on this node, for peers that come after
  // its holders are gone.
  const std::shared_ptr<const FoundVersion> found_;
  plan::DocumentRef metadata_;
  Activity keeping_{mailbox()};  // Not cancelled by Finish, since the metadata may come last.
  const plan::PlanRef plan_;
  const uint64_t signature_;
  const engine::PieceTableRef table_;
  memory::BufferRef buffer_;
  memory::Extents extents_;  // Held while it is being filled.
  std::vector<std::unique_ptr<PeerFetch>> fetches_;
  std::unique_ptr<LocalGather> local_gather_;
  size_t unfinished_sources_ = 0;
  std::vector<v1::Route> routes_;
  std::optional<Finding> host_staging_;
  absl::Time started_;
  absl::Duration transfer_time_;
  std::optional<absl::Status> result_;
  std::vector<Reply<void>> waiters_;
};

using VersionCopyRef = std::shared_ptr<VersionCopy>;

}  // namespace rdmad::pull
