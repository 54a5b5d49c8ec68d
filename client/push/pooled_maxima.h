#pragma once

#include <cstdint>
#include <vector>

#include "client/push/cut_parts.h"
#include "client/session/connection.h"

namespace rdmad::push {

// Gives the other ranks of an open push `own`, which CutParts::Measure made, and returns the same
// maxima over all ranks. It waits for the ranks that share them, for at most the push's timeout.
absl::StatusOr<std::vector<uint32_t>> PoolMaxima(session::Connection& connection, uint64_t push,
                                                 const CutParts& cuts,
                                                 absl::Span<const uint32_t> own);

}  // namespace rdmad::push
