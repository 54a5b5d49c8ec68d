#pragma once

#include "common/thread_pool.h"
#include "daemon/parts/versions.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::serve {

// Validates a wire::Digest, and computes the holder's answer. `parts` are the parts that the
// request names, in order. Blocks.
absl::StatusOr<wire::Response> DigestParts(ThreadPool& pool,
                                           const std::vector<parts::PartRef>& parts,
                                           const wire::Digest& request);

}  // namespace rdmad::serve
