#pragma once

#include <functional>
#include <memory>

#include "common/poller.h"
#include "daemon/actor/thread_runtime.h"
#include "daemon/api/node.h"
#include "daemon/config/options.h"
#include "daemon/edge/grpc_server.h"
#include "daemon/edge/metrics_server.h"
#include "daemon/edge/socket_claim.h"
#include "daemon/edge/tls_folder.h"
#include "daemon/metrics/status_report.h"
#include "daemon/rpc/etcd_client.h"

namespace rdmad {

// A node in the real world: with threads, sockets and NICs.
class Daemon {
 public:
  // `on_fatal` is called, on another thread, if the daemon cannot go on and should be destroyed.
  // The process must have only one thread so far.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(
      const config::Options& options, std::function<void(const absl::Status&)> on_fatal);

  // Clients keep what they have mapped, so an install that is under way still completes.
  ~Daemon();

  // Blocks, and fails if the actors do not answer soon.
  absl::StatusOr<metrics::StatusReport> GetStatus() const;

  // As for a Node.
  void Drain() const;

 private:
  Daemon();
  absl::Status OpenNetworks(const config::Options& options,
                            const absl::StatusOr<std::shared_ptr<edge::TlsFolder>>& peer_tls);

  ThreadRuntime runtime_;
  std::unique_ptr<edge::SocketClaim> claim_;
  std::shared_ptr<edge::TlsFolder> peer_tls_;
  std::unique_ptr<edge::TlsFolder> etcd_tls_;
  std::unique_ptr<rpc::Network> network_;
  std::unique_ptr<rpc::EtcdClient> etcd_;
  std::unique_ptr<api::NodeHandle> handle_;
  std::unique_ptr<api::Node> node_;
  std::unique_ptr<edge::GrpcServer> peer_server_;
  std::unique_ptr<edge::GrpcServer> client_server_;
  // For clients' sessions, and every listener but the data port.
  std::unique_ptr<Poller> listeners_;
  std::unique_ptr<edge::MetricsServer> metrics_server_;
};

}  // namespace rdmad
