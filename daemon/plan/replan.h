#pragma once

#include <vector>

#include "daemon/plan/plan.h"

namespace rdmad::plan {

// Returns a plan that replaces the pieces of `lost_ranks` with pieces from `stock`, which other
// nodes have. Stock pieces are fetched whole, and the install takes the wanted boxes from them. So
// more bytes may move than are wanted, but each is still checked against its holder's checksum
// (CHECKED). NOT_FOUND names a tensor that the stock does not cover.
absl::StatusOr<PlanRef> Replan(const Manifest& manifest, const Plan& plan,
                               const std::vector<bool>& lost_ranks,
                               const std::vector<Piece>& stock);

// The memory to reserve for parsing `lists`, and for a Replan with their pieces as its stock.
uint64_t ReplanningBytes(const Manifest& manifest, const Plan& plan,
                         const std::vector<DocumentRef>& lists);

// Whether rank `other` holds every cut of `piece` too, as the same shard.
bool IsReplicaFor(const Manifest& manifest, const Piece& piece, int other);

}  // namespace rdmad::plan
