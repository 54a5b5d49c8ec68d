#pragma once

#include "common/thread_pool.h"
#include "daemon/store/versions.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad {

class Gpus;

// With more, a call could outlast its timeout.
inline constexpr int kMaxPiecesInDigest = 16;

// A holder's answer to a wire::Digest, which it validates. Blocks.
absl::StatusOr<wire::Response> DigestPart(Gpus& gpus, ThreadPool& pool, const Part& part,
                                          const wire::Digest& request);

}  // namespace rdmad
