#pragma once

// A trainer that connects for each push is alive between its pushes too (CURRENT). Each daemon that
// it pushes through knows that from a keeper: a session that lasts as long as the process.

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::session {

// Returns the keeper's session, and opens one if need be. Thread-safe.
absl::StatusOr<uint64_t> KeeperAt(const std::string& socket);

// Tells the daemons that the process ends, and whether by a failure. A normal exit calls it too. A
// process that ends without it has died.
void DismissKeepers(bool failed);

}  // namespace rdmad::session
