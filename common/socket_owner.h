#pragma once

// Checks that the other end of a TCP connection is a process of this user on this host, by asking
// the kernel's sock_diag. Another user, even root, gives PERMISSION_DENIED. An owner that cannot be
// determined is an error too. Errors name the flags that lift the restriction.

#include "absl/status/status.h"
#include "common/host_port.h"

namespace rdmad {

// For a connection that we accepted. CANCELLED if the caller has already closed it.
absl::Status CheckCallerIsOwnUser(int socket);

// For a connection that we made, which the other end need not have accepted yet.
absl::Status CheckCalleeIsOwnUser(int socket);

// For whoever listens on `address` at this moment.
absl::Status CheckListenerIsOwnUser(const SocketAddress& address);

// The error for an address that is not this host's.
absl::Status NotOnThisHost();

}  // namespace rdmad
