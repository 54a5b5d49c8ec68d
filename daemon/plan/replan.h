#pragma once

#include <vector>

#include "daemon/plan/plan.h"

namespace rdmad::plan {

// Returns a plan that needs none of `plan`'s pieces of `lost_ranks`, but takes the same bytes from
// pieces in `stock`. Those are fetched whole, and cut by the install: more than is wanted may move,
// but every byte is still checked against its holder's checksum (CHECKED). NOT_FOUND names a
// tensor that the stock does not cover.
absl::StatusOr<PlanRef> Replan(const Manifest& manifest, const Plan& plan,
                               const std::vector<bool>& lost_ranks,
                               const std::vector<Piece>& stock);

// The memory to reserve for reading those lists of pieces, and for a Replan with them as its stock.
uint64_t ReplanningBytes(const Manifest& manifest, const Plan& plan,
                         const std::vector<DocumentRef>& lists);

// Whether rank `other` holds every cut of `piece` too, as the same shard.
bool IsReplicaFor(const Manifest& manifest, const Piece& piece, int other);

}  // namespace rdmad::plan
