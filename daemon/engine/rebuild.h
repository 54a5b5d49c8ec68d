#pragma once

#include "daemon/gpu/gpus.h"

namespace rdmad::engine {

// Makes `target` what `base` is with `delta` applied, wherever each of them lies. The delta may be
// empty, or lie within the target, and is not trusted: the caller checks the result (CHECKED).
// Blocks.
absl::Status Rebuild(gpu::Gpus& gpus, const Slice& base, const Slice& delta, const Slice& target);

}  // namespace rdmad::engine
