#pragma once

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/host_port.h"
#include "common/unique_fd.h"

namespace rdmad::tcp {

// As Connect, but only to a process of this user on this host. No other gets a byte. Another user
// is PERMISSION_DENIED, and another host FAILED_PRECONDITION.
absl::StatusOr<UniqueFd> ConnectToOwnUser(const HostPort& endpoint, absl::Duration timeout);

// PERMISSION_DENIED if another user of this host listens on `endpoint`. May block on DNS.
absl::Status CheckNoOtherUserListens(const HostPort& endpoint);

}  // namespace rdmad::tcp
