#pragma once

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/host_port.h"
#include "common/unique_fd.h"

namespace rdmad::tcp {

// Like Connect, but only to a process of this user on this host. Nothing is sent to any other.
// Returns PERMISSION_DENIED for another user, and FAILED_PRECONDITION for another host.
absl::StatusOr<UniqueFd> ConnectToOwnUser(const HostPort& endpoint, absl::Duration timeout);

// PERMISSION_DENIED if another user of this host listens on `endpoint`. May block on DNS.
absl::Status CheckNoOtherUserListens(const HostPort& endpoint);

}  // namespace rdmad::tcp
