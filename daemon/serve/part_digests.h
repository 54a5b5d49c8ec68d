#pragma once

#include "common/thread_pool.h"
#include "daemon/parts/versions.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::serve {

// A holder's answer to a wire::Digest, which it validates. `parts` are those that it names. Blocks.
absl::StatusOr<wire::Response> DigestParts(ThreadPool& pool,
                                           const std::vector<parts::PartRef>& parts,
                                           const wire::Digest& request);

}  // namespace rdmad::serve
