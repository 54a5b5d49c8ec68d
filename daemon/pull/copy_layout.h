#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "daemon/engine/piece_table.h"
#include "daemon/plan/plan.h"
#include "daemon/pull/fetch_split.h"
#include "daemon/pull/peer_fetch.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Where one reader's pieces will lie on this node, and where those that are not yet here come from.
struct CopyLayout {
  struct Base {
    engine::PieceTableRef table;
    std::shared_ptr<const wire::Version> version;
  };

  struct Inputs {
    std::shared_ptr<const FoundVersion> found;
    plan::PlanRef plan;
    uint64_t signature = 0;    // Of all the plan's pieces.
    std::vector<bool> is_own;  // By holder: whether it is this node.
    bool on_gpu = false;

    std::vector<engine::PieceTableRef> shared;  // This node's copies of the version.

    // Copies of other versions, best first. Only what differs from their pieces need be fetched.
    std::vector<Base> bases;

    // How shared pieces are divided among GPUs. If `split` is null, it is computed from
    // `gpu_readers`.
    std::shared_ptr<const FetchSplit> split;
    std::vector<GpuReader> gpu_readers;
  };

  struct Location {
    size_t copy = 0;  // An index into `shared_in_use` followed by `new_copies`.
    const engine::StagedPiece* piece = nullptr;
  };

  // A copy for pieces that no shared copy has.
  struct NewCopy {
    const GpuReader* owner =
        nullptr;  // The GPU reader whose share this is, or null for this reader.
    engine::PieceTableRef table;
    uint64_t size_bytes = 0;
    std::vector<engine::StagedPiece*> own;  // The pieces of this node's own parts.
    std::vector<PeerFetch::Spec> fetches;
  };

  // Touches no actor, so a worker may call it. Takes time in proportion to the pieces.
  static CopyLayout Of(const Inputs& inputs);

  std::vector<Location> locations;    // For each of the plan's pieces.
  std::vector<size_t> shared_in_use;  // Indices into the inputs' `shared`.
  uint64_t total_bytes = 0;
  std::vector<NewCopy> new_copies;
  std::shared_ptr<const FetchSplit> split;
};

}  // namespace rdmad::pull
