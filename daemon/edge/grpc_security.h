#pragma once

// How gRPC connects, with TLS or without. A null `tls` means without.

#include <grpcpp/channel.h>
#include <grpcpp/security/server_credentials.h>

#include <memory>
#include <string>

#include "common/host_port.h"
#include "daemon/edge/tls_folder.h"

namespace rdmad::edge {

// Admits only callers that the CA vouches for. Each handshake takes the folder's latest files, so
// `tls` must outlive the server.
std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const TlsFolder* tls);

// A channel that shares no connection and no back-off with any other. The server's certificate must
// have `dns_name`, or the server's host name if `dns_name` is empty.
std::shared_ptr<grpc::Channel> OpenChannel(const HostPort& server, const TlsFolder* tls,
                                           const std::string& dns_name, int max_message_bytes);

// Whether a call failed because the server closed a connection that had only just opened.
bool IsHangUp(const std::string& grpc_text);

// The cause of a failure to connect, with the fix if TLS may be at fault. `flag` is the flag that
// sets `tls`.
std::string ExplainConnectionError(const std::string& grpc_text, const TlsFolder* tls,
                                   absl::string_view flag);

}  // namespace rdmad::edge
