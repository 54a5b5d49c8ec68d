#include "daemon/edge/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <thread>
#include <tuple>
#include <utility>

#include "common/answered.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/api/local_api.h"
#include "daemon/api/peer_api.h"
#include "daemon/edge/call_limits.h"
#include "daemon/edge/completion_loop.h"
#include "daemon/edge/grpc_security.h"
#include "daemon/wire/health.grpc.pb.h"
#include "daemon/wire/peer.grpc.pb.h"
#include "rdmad/v1/daemon.grpc.pb.h"

namespace rdmad::edge {
namespace {

// A status travels in 8 KiB of metadata, where percent-encoding may triple each byte.
constexpr size_t kMaxErrorBytes = 2400;

void Serve(const api::NodeHandle& node, wire::Request request, Reply<wire::Response> reply) {
  api::ServePeer(node, std::move(request), std::move(reply));
}

namespace health = grpc::health::v1;

void Serve(const api::NodeHandle& /*node*/, const health::HealthCheckRequest& request,
           Reply<health::HealthCheckResponse> reply) {
  if (!request.service().empty() && request.service() != v1::Daemon::service_full_name()) {
    return reply(NotFound("there is no service named %s", Quote(request.service())));
  }
  health::HealthCheckResponse response;
  response.set_status(health::HealthCheckResponse::SERVING);
  reply(std::move(response));
}

// Lives from the arrival of a request until gRPC says that the call is over.
template <typename Request, typename Response>
struct Call {
  void Answer(const absl::StatusOr<Response>& result, void* tag) {
    if (result.ok()) return writer.Finish(*result, grpc::Status::OK, tag);
    context.AddTrailingMetadata(kAnsweredTrailer, "1");
    writer.FinishWithError({static_cast<grpc::StatusCode>(result.status().code()),
                            Abbreviate(Printable(result.status().message()), kMaxErrorBytes)},
                           tag);
  }

  grpc::ServerContext context;
  Request request;
  grpc::ServerAsyncResponseWriter<Response> writer{&context};
};

template <typename Service>
class Server final : public GrpcServer {
 public:
  ~Server() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
    gate_->Close();
    queue_->Shutdown();
    if (thread_.joinable()) thread_.join();
    RunCompletions(*queue_);
  }

  // `builder` may hold further settings.
  absl::Status Build(const TlsFolder* tls, grpc::ServerBuilder& builder) {
    credentials_ = ListenerCredentials(tls);
    entrance_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials_);
    builder.RegisterService(&std::get<0>(services_)).RegisterService(&std::get<1>(services_));
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    return server_ != nullptr ? absl::OkStatus() : Internal("gRPC's server did not start");
  }

  void Start(const api::NodeHandle& node, const std::vector<std::shared_ptr<Listener>>& listeners,
             Poller& poller) override {
    node_ = &node;
    AcceptMethods(std::get<Service>(services_));
    Accept(&health::Health::AsyncService::RequestCheck);
    thread_ = StartThread("rdmad-grpc", [this] { RunCompletions(*queue_); });
    for (const std::shared_ptr<Listener>& listener : listeners) {
      poller.Wake(
          std::make_shared<Acceptor>(listener, [this, from = listener->fd()](UniqueFd socket) {
            grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
            connection.listener_fd = from;
            connection.fd = socket.Release();
            entrance_->HandleNewConnection(&connection);
          }));
    }
  }

 private:
  template <typename Base, typename Request, typename Response>
  using Method = void (Base::*)(grpc::ServerContext*, Request*,
                                grpc::ServerAsyncResponseWriter<Response>*, grpc::CompletionQueue*,
                                grpc::ServerCompletionQueue*, void*);

  template <typename Request>
  using ServiceOf = std::conditional_t<std::is_same_v<Request, health::HealthCheckRequest>,
                                       health::Health::AsyncService, Service>;

  void AcceptMethods(wire::Peer::AsyncService& /*service*/) { Accept(&Service::RequestCall); }

  void AcceptMethods(v1::Daemon::AsyncService& /*service*/) {
    Accept(&Service::RequestUpload);
    Accept(&Service::RequestDownload);
    Accept(&Service::RequestBeginPush);
    Accept(&Service::RequestShareMaxima);
    Accept(&Service::RequestWaitMaxima);
    Accept(&Service::RequestEndPush);
    Accept(&Service::RequestWaitCommit);
    Accept(&Service::RequestStage);
    Accept(&Service::RequestWaitStaged);
    Accept(&Service::RequestRelease);
    Accept(&Service::RequestSubscribe);
    Accept(&Service::RequestNextUpdate);
    Accept(&Service::RequestDescribe);
    Accept(&Service::RequestDigest);
    Accept(&Service::RequestListVersions);
    Accept(&Service::RequestRemove);
    Accept(&Service::RequestPin);
    Accept(&Service::RequestListReaders);
    Accept(&Service::RequestWaitInstalled);
    Accept(&Service::RequestLeave);
    Accept(&Service::RequestGetStatus);
    Accept(&Service::RequestGetTimeline);
    Accept(&Service::RequestListDevices);
    Accept(&Service::RequestListPeers);
    Accept(&Service::RequestTestPeer);
    Accept(&Service::RequestTestGpus);
    Accept(&Service::RequestTrim);
  }

  template <typename Base, typename Request, typename Response>
  void Accept(Method<Base, Request, Response> method) {
    const auto call = std::make_shared<Call<Request, Response>>();
    void* over = NewTag([call](bool) {});
    call->context.AsyncNotifyWhenDone(over);
    (std::get<ServiceOf<Request>>(services_).*method)(
        &call->context, &call->request, &call->writer, queue_.get(), queue_.get(),
        NewTag([this, method, call, over](bool arrived) {
          if (!arrived) {  // The server is stopping, and `over` will never come.
            delete static_cast<Completion*>(over);
            return;
          }
          gate_->IfOpen([&] { Accept(method); });
          Dispatch(call);
        }));
  }

  template <typename Request, typename Response>
  void Dispatch(const std::shared_ptr<Call<Request, Response>>& call) {
    const std::weak_ptr<Call<Request, Response>> weak = call;
    Reply<Response> reply(
        [weak, gate = gate_](const absl::StatusOr<Response>& result) {
          gate->IfOpen([&] {
            if (const auto open = weak.lock()) open->Answer(result, NewTag([open](bool) {}));
          });
        },
        weak);
    if constexpr (std::is_same_v<Request, wire::Request>) {
      if (call->request.has_call_back())
        call->request.set_source_host(HostPort::FromUri(call->context.peer()).host);
    }
    const auto ticket = limits_.Admit(call->context, call->request, node_->runtime.refusals());
    if (!ticket.ok()) return reply(ticket.status());
    Serve(*node_, std::move(call->request), Admission::Hold(*ticket, std::move(reply)));
  }

  const std::shared_ptr<Gate> gate_ = std::make_shared<Gate>();
  std::shared_ptr<grpc::ServerCredentials> credentials_;  // The server calls back into them.
  std::tuple<Service, health::Health::AsyncService> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> entrance_;
  std::unique_ptr<grpc::Server> server_;
  const api::NodeHandle* node_ = nullptr;
  CallLimits limits_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::ForClients() {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  auto server = std::make_unique<Server<v1::Daemon::AsyncService>>();
  RDMAD_RETURN_IF_ERROR(server->Build(/*tls=*/nullptr, builder));
  return server;
}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::ForPeers(const TlsFolder* tls) {
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(kMaxPeerMessageBytes);
  auto server = std::make_unique<Server<wire::Peer::AsyncService>>();
  RDMAD_RETURN_IF_ERROR(server->Build(tls, builder));
  return server;
}

}  // namespace rdmad::edge
