#pragma once

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "common/host_port.h"
#include "common/poller.h"
#include "common/unique_fd.h"
#include "daemon/api/node_handle.h"

struct MHD_Daemon;

namespace rdmad::edge {

// Serves /metrics, /healthz and /readyz over HTTP, and nothing else.
class MetricsServer {
 public:
  // `node` must outlive the server, and `poller` must stop before the server goes.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const HostPort& address,
                                                              const api::NodeHandle& node,
                                                              Poller& poller);

  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

 private:
  class Entrance;

  MetricsServer() = default;
  void Serve(UniqueFd socket);

  MHD_Daemon* server_ = nullptr;
  std::atomic<int> connections_ = 0;
};

}  // namespace rdmad::edge
