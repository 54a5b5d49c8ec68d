#pragma once

// A trainer that reconnects for each push is still alive between pushes (CURRENT). Each daemon that
// it pushes through learns this from a keeper: an extra session that lasts as long as the process.

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::session {

// Returns the ID of this process's keeper session at `socket`, and opens one if needed.
// Thread-safe.
absl::StatusOr<uint64_t> KeeperAt(const std::string& socket);

// Tells the daemons that the process is ending, and whether it failed. A normal exit calls this
// automatically. A process that ends without the call counts as having died.
void DismissKeepers(bool failed);

}  // namespace rdmad::session
