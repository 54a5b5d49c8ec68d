#pragma once

#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// Converts `listed`. Sets only `tensors` and `aliases` in the result.
absl::StatusOr<VersionContents> ReadContents(const v1::Contents& listed);

}  // namespace rdmad::session
