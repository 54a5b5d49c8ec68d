#pragma once

#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// Fills in the tensors and the aliases.
absl::StatusOr<VersionContents> ReadContents(const v1::Contents& listed);

}  // namespace rdmad::session
