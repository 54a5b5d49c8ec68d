#pragma once

// An FP8 weight and its scales are one unit. They are known by their names, so this holds for
// ready-made checkpoints as for what a push has quantised.

#include "daemon/plan/match.h"

namespace rdmad::plan {

// The aliases for scales that the manifest's aliases for FP8 weights imply, and that it lacks.
Aliases ListImpliedAliases(const Manifest& manifest);

// Refuses a destination that would be left with an FP8 weight and scales that are not its own.
absl::Status CheckScalesAreWanted(const Manifest& manifest, const Layout& wants,
                                  const Matching& matching);

}  // namespace rdmad::plan
