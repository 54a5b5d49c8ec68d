#pragma once

#include "absl/status/status.h"
#include "daemon/plan/manifest.h"

namespace rdmad::plan {

// Refuses a version that cannot be what its trainer meant, before it retires a good version
// (CURRENT). Such a version has no tensors, or has empty placeholders for weights, or has FP8
// scales that do not cover their weight.
//
// Only a commit runs these checks. A version that is already in a store can always be pulled.
absl::Status CheckMayCommit(const Manifest& manifest);

}  // namespace rdmad::plan
