#include "daemon/edge/metrics_server.h"

#include <microhttpd.h>

#include <functional>
#include <utility>

#include "common/listener.h"
#include "common/text.h"
#include "daemon/api/node.h"
#include "daemon/edge/ask_actor.h"
#include "daemon/edge/prometheus.h"
#include "daemon/metrics/monitor.h"
#include "transports/tcp/socket.h"

namespace rdmad::edge {
namespace {

// A thread is held only while the actors are asked, and not by an idle connection.
constexpr unsigned kThreads = 4;
constexpr int kMaxConnections = 512;
constexpr unsigned kIdleSeconds = 2;

struct Response {
  unsigned code = 0;
  std::string body;
};

Response Unwell(absl::string_view why) { return {503, Printable(why) + "\n"}; }

Response Answer(const api::NodeHandle& node, absl::string_view method, absl::string_view path) {
  if (path != "/metrics" && path != "/healthz" && path != "/readyz") {
    return {404, "There are /metrics, /healthz and /readyz.\n"};
  }
  if (method != "GET" && method != "HEAD") return {405, "Use GET.\n"};

  const absl::StatusOr<metrics::StatusReport> status = AskActor(node.node, &api::Node::GetStatus);
  if (!status.ok()) return Unwell(status.status().message());
  if (path == "/readyz" && !status->ready()) return Unwell(status->waiting_for());
  if (path != "/metrics") return {200, "ok\n"};

  const absl::StatusOr<metrics::Tally> tally = AskActor(node.monitor, &metrics::Monitor::GetTally);
  return tally.ok() ? Response{200, FormatMetrics(*status, *tally)}
                    : Unwell(tally.status().message());
}

MHD_Result Handle(void* node, MHD_Connection* connection, const char* path, const char* method,
                  const char* /*version*/, const char* /*upload*/, size_t* /*upload_bytes*/,
                  void** /*state*/) noexcept {
  auto [code, body] = Answer(*static_cast<const api::NodeHandle*>(node), method, path);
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

void CountClosed(void* open, MHD_Connection* /*connection*/, void** /*state*/,
                 MHD_ConnectionNotificationCode event) noexcept {
  if (event == MHD_CONNECTION_NOTIFY_CLOSED) --*static_cast<std::atomic<int>*>(open);
}

}  // namespace

// Stops accepting at the limit, so that further connections wait in the kernel's queue.
// libmicrohttpd would close them.
class MetricsServer::Entrance final : public Acceptor {
 public:
  Entrance(UniqueFd socket, MetricsServer& server)
      : Acceptor(std::make_shared<Listener>(std::move(socket), Listener::WhenShort::kAnswer),
                 std::bind_front(&MetricsServer::Serve, &server)),
        server_(server) {}

  Poller::Next Step() override {
    return server_.connections_ < kMaxConnections ? Acceptor::Step() : Poller::Next::kTick;
  }

 private:
  const MetricsServer& server_;
};

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const HostPort& address,
                                                                    const api::NodeHandle& node,
                                                                    Poller& poller) {
  absl::StatusOr<UniqueFd> listener = tcp::Listen(address);
  if (!listener.ok()) {
    return Unavailable("cannot listen on %s (%s); choose another --metrics", address.ToString(),
                       listener.status().message());
  }
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Handle makes it const again.
  auto* context = const_cast<api::NodeHandle*>(&node);
  std::unique_ptr<MetricsServer> self(new MetricsServer());
  // libmicrohttpd divides its connection limit among its threads, but any one thread may get every
  // connection.
  self->server_ = MHD_start_daemon(
      MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC, /*port=*/0, nullptr,
      nullptr, Handle, context, MHD_OPTION_THREAD_POOL_SIZE, kThreads, MHD_OPTION_CONNECTION_LIMIT,
      kThreads * (kMaxConnections + 1U), MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds,
      MHD_OPTION_NOTIFY_CONNECTION, CountClosed, &self->connections_, MHD_OPTION_END);
  if (self->server_ == nullptr) return ErrnoError(errno, "starting the server of --metrics");
  poller.Wake(std::make_shared<Entrance>(*std::move(listener), *self));
  return self;
}

MetricsServer::~MetricsServer() {
  if (server_ != nullptr) MHD_stop_daemon(server_);
}

void MetricsServer::Serve(UniqueFd socket) {
  SocketAddress caller;
  if (getpeername(socket.get(), caller.get(), &caller.size) != 0) return;
  if (MHD_add_connection(server_, socket.Release(), caller.get(), caller.size) == MHD_YES) {
    ++connections_;
  }
}

}  // namespace rdmad::edge
