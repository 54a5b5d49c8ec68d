#pragma once

// An FP8 weight and its scales must be updated together. Scales are recognised by name, so these
// checks apply to ready-made checkpoints as well as to weights that a push has quantised.

#include "daemon/plan/match.h"

namespace rdmad::plan {

// An alias of an FP8 weight implies an alias of its scales. Returns those that the manifest lacks.
Aliases ListImpliedAliases(const Manifest& manifest);

// Refuses a destination that would end up with an FP8 weight and scales that do not belong to it.
absl::Status CheckScalesAreWanted(const Manifest& manifest, const Layout& wants,
                                  const Matching& matching);

}  // namespace rdmad::plan
