#pragma once

#include "absl/status/status.h"
#include "daemon/plan/manifest.h"

namespace rdmad::plan {

// Refuses a version that cannot be what its trainer meant, before it retires one that is (CURRENT):
// one with no tensors, one of placeholders, and one with FP8 scales that do not cover their weight.
//
// Only a commit asks this. A version that a store already holds can always be pulled.
absl::Status CheckMayCommit(const Manifest& manifest);

}  // namespace rdmad::plan
