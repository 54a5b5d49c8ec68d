#pragma once

#include "common/thread_pool.h"
#include "daemon/gpu/gpus.h"
#include "daemon/parts/versions.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::serve {

// A holder's answer to a wire::Digest, which it validates. Blocks.
absl::StatusOr<wire::Response> DigestPart(gpu::Gpus& gpus, ThreadPool& pool,
                                          const parts::Part& part, const wire::Digest& request);

}  // namespace rdmad::serve
