#pragma once

#include <vector>

#include "daemon/engine/piece_table.h"
#include "daemon/parts/versions.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Gathers pieces of this node's own parts, for a reader that cannot map the GPU that they are on.
class LocalGather final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    engine::PieceTableRef table;
    std::vector<engine::StagedPiece*> pieces;
  };

  // Leases the parts at once.
  LocalGather(const Dependencies& deps, Spec spec, Reply<void> done);

  void Start(memory::BufferRef buffer);

 private:
  void CopyIfReady();
  void OnError(const absl::Status& error) override { done_(error); }

  const Dependencies& deps_;
  const Spec spec_;
  Reply<void> done_;
  parts::LeaseRef lease_;
  memory::BufferRef buffer_;
};

}  // namespace rdmad::pull
