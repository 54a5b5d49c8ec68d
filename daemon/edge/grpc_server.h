#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/host_port.h"

namespace rdmad {

class TlsFolder;
struct NodeContext;

// A gRPC server whose handlers only post to the node's actors. A call that waits holds no thread.
class GrpcServer {
 public:
  // rdmad.v1.Daemon, with the health service and reflection.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> ForClients(const std::string& socket_path);

  // rdmad.wire.Peer. `tls` is null for plain text, or else must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> ForPeers(const HostPort& listen,
                                                              const TlsFolder* tls);

  // Cancels the calls that are under way. Later answers to them are dropped.
  virtual ~GrpcServer() = default;

  // The TCP port that was bound, which is news if port 0 was asked for.
  virtual uint16_t port() const = 0;

  // Calls queue up until this. `node` must outlive the server.
  virtual void Start(const NodeContext& node) = 0;
};

// Sends gRPC's own messages to our log, at debug level: we report the failures that matter.
void RedirectGrpcLog();

}  // namespace rdmad
