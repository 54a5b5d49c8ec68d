#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "daemon/plan/arrangement.h"
#include "daemon/plan/manifest.h"
#include "daemon/plan/piece.h"

namespace rdmad::plan {

// How well this node can reach a rank's part, best first. It decides among replicas. A part is near
// if it is on this node, but on a GPU that the reader cannot map.
enum class Reach : uint8_t { kLocal, kNear, kRemote, kGone };

// How to turn one version's shards into one reader's. It names no version, segment or node, so it
// serves for as long as the layouts stay the same.
struct Plan {
  // The install plan's sources are these ranks' segments, then the pieces.
  std::vector<int> local_ranks;
  std::vector<Piece> pieces;
  DocumentRef install;  // A v1::InstallPlan.

  // How many of the wanted bytes each source provides. Tied names count once.
  std::vector<uint64_t> wanted_bytes;
  size_t copies = 0;        // Entries in `install`. One entry may repeat for many shards.
  size_t copies_made = 0;   // How many copies the client makes, counting every repeat.
  size_t unread_bytes = 0;  // The bytes of `install` that only name unwanted tensors.
};

// An upper bound on the memory to parse a plan's `install`, and to track each copy in it.
uint64_t UnpackedBytes(const Plan& plan);

using PlanRef = std::shared_ptr<const Plan>;

// By rank, for the local parts that are arranged.
using Arrangements = std::map<int, ArrangementRef>;

// Fails, before anything moves, unless every wanted name exists with that dtype and shape. Only
// wanted bytes are put in pieces, and a box that is wanted under two names is put there once.
absl::StatusOr<PlanRef> BuildPlan(const Manifest& manifest, const Layout& asked,
                                  const std::vector<Reach>& reach_by_rank,
                                  const Workspace& workspace = {},
                                  const Arrangements& arrangements = {});

}  // namespace rdmad::plan
