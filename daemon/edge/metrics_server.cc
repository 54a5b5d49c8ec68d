#include "daemon/edge/metrics_server.h"

#include <microhttpd.h>

#include "common/text.h"
#include "daemon/edge/ask_actor.h"
#include "daemon/monitor/monitor.h"
#include "daemon/monitor/prometheus.h"
#include "daemon/node.h"
#include "transports/tcp/socket.h"

namespace rdmad {
namespace {

// A thread is held only while the actors are asked, and not by an idle connection.
constexpr unsigned kThreads = 4;
constexpr unsigned kMaxConnections = 512;
constexpr unsigned kIdleSeconds = 2;

struct Response {
  unsigned code = 0;
  std::string body;
};

Response Unwell(absl::string_view why) { return {503, Printable(why) + "\n"}; }

Response Answer(const NodeContext& node, absl::string_view method, absl::string_view path) {
  if (path != "/metrics" && path != "/healthz" && path != "/readyz") {
    return {404, "There are /metrics, /healthz and /readyz.\n"};
  }
  if (method != "GET" && method != "HEAD") return {405, "Use GET.\n"};

  const absl::StatusOr<StatusReport> status = AskActor(node.node, &Node::GetStatus);
  if (!status.ok()) return Unwell(status.status().message());
  if (path == "/readyz" && !status->ready()) return Unwell(status->waiting_for());
  if (path != "/metrics") return {200, "ok\n"};

  const absl::StatusOr<Tally> tally = AskActor(node.monitor, &Monitor::GetTally);
  return tally.ok() ? Response{200, FormatMetrics(*status, *tally)}
                    : Unwell(tally.status().message());
}

MHD_Result Handle(void* node, MHD_Connection* connection, const char* path, const char* method,
                  const char* /*version*/, const char* /*upload*/, size_t* /*upload_bytes*/,
                  void** /*state*/) noexcept {
  auto [code, body] = Answer(*static_cast<const NodeContext*>(node), method, path);
  const std::unique_ptr<MHD_Response, decltype(&MHD_destroy_response)> response(
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY),
      MHD_destroy_response);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response.get(), "Content-Type",
                          "text/plain; version=0.0.4; charset=utf-8");
  MHD_add_response_header(response.get(), "X-Content-Type-Options", "nosniff");
  MHD_add_response_header(response.get(), "Allow", "GET, HEAD");
  return MHD_queue_response(connection, code, response.get());
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const HostPort& address,
                                                                    const NodeContext& node) {
  absl::StatusOr<UniqueFd> listener = tcp::Listen(address);
  if (!listener.ok()) {
    return Unavailable("cannot listen on %s (%s); choose another --metrics", address.ToString(),
                       listener.status().message());
  }
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Handle makes it const again.
  auto* context = const_cast<NodeContext*>(&node);
  MHD_Daemon* server =
      MHD_start_daemon(MHD_USE_EPOLL_INTERNAL_THREAD, /*port=*/0, nullptr, nullptr, Handle, context,
                       MHD_OPTION_LISTEN_SOCKET, listener->Release(), MHD_OPTION_THREAD_POOL_SIZE,
                       kThreads, MHD_OPTION_CONNECTION_LIMIT, kMaxConnections,
                       MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
  if (server == nullptr) return ErrnoError(errno, "starting the server of --metrics");
  return std::make_unique<MetricsServer>(server);
}

MetricsServer::~MetricsServer() { MHD_stop_daemon(server_); }

}  // namespace rdmad
