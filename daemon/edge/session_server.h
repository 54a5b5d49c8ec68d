#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/poller.h"

namespace rdmad {

struct NodeContext;

// Serves the descriptor socket, as proto/rdmad/v1/daemon.proto describes it, until the result is
// destroyed. `listener` and `node` must outlive that.
absl::StatusOr<std::unique_ptr<Poller>> StartSessionServer(int listener, const NodeContext& node);

}  // namespace rdmad
