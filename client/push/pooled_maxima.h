#pragma once

#include <cstdint>
#include <vector>

#include "client/push/cut_parts.h"
#include "client/session/connection.h"

namespace rdmad::push {

// Sends `own`, the result of CutParts::Measure, to the other ranks of an open push, and returns the
// same maxima taken over all ranks. Waits for the ranks that share the scales, for at most the
// push's timeout.
absl::StatusOr<std::vector<uint32_t>> PoolMaxima(session::Connection& connection, uint64_t push,
                                                 const CutParts& cuts,
                                                 absl::Span<const uint32_t> own);

}  // namespace rdmad::push
