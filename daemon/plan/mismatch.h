#pragma once

// The errors for a destination that does not fit a version. Each names the likeliest remedy.

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "daemon/plan/manifest.h"

namespace rdmad::plan {

absl::Status ExplainWrongType(const TensorSpec& held, const TensorSpec& wanted);

// `missing` must not be empty.
absl::Status ExplainMissing(const Manifest& manifest, absl::Span<const absl::string_view> missing);

// For a tied weight `wanted` that the version lacks, where `held` shows that the module has a
// weight of its own.
absl::Status ExplainUntied(absl::string_view wanted, absl::string_view held);

}  // namespace rdmad::plan
