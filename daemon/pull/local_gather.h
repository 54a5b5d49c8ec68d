#pragma once

#include <vector>

#include "daemon/parts/versions.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/staged_piece.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Gathers pieces of this node's own parts, for a reader that cannot map the GPU that they are on.
class LocalGather final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    std::shared_ptr<const void> plan;  // Keeps the pieces' cuts alive for the workers.
    std::vector<StagedPiece*> pieces;  // Must outlive this.
  };

  // Leases the parts at once.
  LocalGather(const Dependencies& deps, Spec spec, Reply<void> done);

  void Start(SegmentRef segment);

 private:
  void CopyIfReady();
  void OnError(const absl::Status& error) override { done_(error); }

  const Dependencies& deps_;
  const Spec spec_;
  Reply<void> done_;
  parts::LeaseRef lease_;
  SegmentRef segment_;
};

}  // namespace rdmad::pull
