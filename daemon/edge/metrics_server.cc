#include "daemon/edge/metrics_server.h"

#include <civetweb.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/edge/ask_actor.h"
#include "daemon/log.h"
#include "daemon/monitor/monitor.h"
#include "daemon/monitor/prometheus.h"
#include "daemon/node.h"

namespace rdmad {
namespace {

struct Response {
  int code = 0;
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

// Takes every request, so that none reaches the library's own file server.
int Handle(mg_connection* connection) noexcept {
  const mg_request_info& request = *mg_get_request_info(connection);
  const absl::string_view method = absl::NullSafeStringView(request.request_method);
  const Response response = Answer(*static_cast<const NodeContext*>(request.user_data), method,
                                   absl::NullSafeStringView(request.local_uri));
  const std::string text = absl::StrCat(
      "HTTP/1.1 ", response.code, " ", mg_get_response_code_text(connection, response.code),
      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nX-Content-Type-Options: "
      "nosniff"
      "\r\nAllow: GET, HEAD\r\nConnection: close\r\nContent-Length: ",
      response.body.size(), "\r\n\r\n", method == "HEAD" ? "" : response.body);
  mg_write(connection, text.data(), text.size());
  return response.code;
}

int LogTrouble(const mg_connection* /*connection*/, const char* message) noexcept {
  LogDebug("http: %s", message);
  return 1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const HostPort& address,
                                                                    const NodeContext& node) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> resolved, Resolve(address));
  const std::string listen = resolved.front().ToHostPort().ToString();
  // An idle connection holds a thread until it times out, and must not starve the probes.
  auto settings = std::to_array<const char*>({"listening_ports", listen.c_str(), "num_threads", "8",
                                              "request_timeout_ms", "2000", nullptr});
  const mg_callbacks callbacks = {.begin_request = Handle, .log_message = LogTrouble};
  mg_init_library(MG_FEATURES_DEFAULT);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Handle makes it const again.
  mg_context* server = mg_start(&callbacks, const_cast<NodeContext*>(&node), settings.data());
  if (server != nullptr) return std::make_unique<MetricsServer>(server);
  mg_exit_library();
  return Unavailable(
      "cannot listen on %s: the port is in use, or the address is not this node's; choose another "
      "--metrics",
      address.ToString());
}

MetricsServer::~MetricsServer() {
  mg_stop(server_);
  mg_exit_library();
}

}  // namespace rdmad
