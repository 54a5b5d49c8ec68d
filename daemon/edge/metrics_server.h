#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/host_port.h"
#include "daemon/node_context.h"

struct MHD_Daemon;

namespace rdmad {

// Serves /metrics, /healthz and /readyz over HTTP, and nothing else.
class MetricsServer {
 public:
  // `node` must outlive the server.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const HostPort& address,
                                                              const NodeContext& node);

  explicit MetricsServer(MHD_Daemon* server) : server_(server) {}
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

 private:
  MHD_Daemon* const server_;
};

}  // namespace rdmad
