#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "common/unique_fd.h"

namespace rdmad {

// Where the daemon listens when neither a flag nor RDMAD_SOCKET says: /run/rdmad/rdmad.sock for
// root, and /tmp/rdmad-UID/rdmad.sock for other users.
std::string DefaultSocketPath();

// The default socket of a daemon that root runs.
inline constexpr const char* kSystemSocketPath = "/run/rdmad/rdmad.sock";

// The second socket, beside the gRPC socket. It carries sessions and segment descriptors.
std::string DescriptorSocketPath(const std::string& socket_path);

// Checks that both sockets' paths fit in a sockaddr_un.
absl::Status CheckSocketPath(const std::string& socket_path);

// Every socket that these functions make is non-blocking.

absl::StatusOr<UniqueFd> NewUnixSocket(int type);
absl::Status ConnectUnix(int socket, const std::string& path);

// True if `path` is a socket that nothing listens on any more.
bool IsStaleSocket(const std::string& path, int type);

// Nothing may exist at `path`.
absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type);

}  // namespace rdmad
