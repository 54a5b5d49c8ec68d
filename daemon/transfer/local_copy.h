#pragma once

#include <vector>

#include "daemon/store/versions.h"
#include "daemon/transfer/staged_piece.h"
#include "daemon/transfer/version_search.h"

namespace rdmad {

// Gathers pieces of this node's own parts, for a reader that cannot map the GPU that they are on.
class LocalCopy final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    std::shared_ptr<const void> plan;  // Keeps the pieces' cuts alive for the workers.
    std::vector<StagedPiece*> pieces;  // Must outlive this.
  };

  // Leases the parts at once.
  LocalCopy(const NodeContext& context, Spec spec, Reply<void> done);

  void Start(SegmentRef segment);

 private:
  void CopyIfReady();
  void OnError(const absl::Status& error) override { done_(error); }

  const NodeContext& context_;
  const Spec spec_;
  Reply<void> done_;
  LeaseRef lease_;
  SegmentRef segment_;
};

}  // namespace rdmad
