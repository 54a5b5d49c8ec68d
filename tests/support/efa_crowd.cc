// Many peers in one process: one for each EFA device of its modelled host, with a name and a
// control port of its own. They join the daemon at the address that is the only argument, and then
// print "joined". They hold no weights, but pass a trial in either direction. Each line of standard
// input has all of them read the daemon's probe, and is answered with "read" or "error: " and a
// message.
//
// An open port takes megabytes and a thread, so only the last few that were used stay open. The
// daemon is not told: it keeps all that it would keep for peers that are idle.

#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>

#include <atomic>
#include <deque>
#include <future>
#include <iostream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/mutex.h"
#include "common/status.h"
#include "daemon/catalog/keys.h"
#include "daemon/fabric/messages.h"
#include "daemon/fabric/trial.h"
#include "daemon/rpc/peer_caller.h"
#include "daemon/wire/peer.grpc.pb.h"
#include "transports/libfabric/environment.h"
#include "transports/libfabric/port.h"
#include "transports/probe.h"

namespace rdmad::test {
namespace {

constexpr size_t kHoldersOpen = 64;
constexpr int kReadersAtOnce = 8;
constexpr int kTimerSlackNanoseconds = 5'000'000;  // Or so many ports' polling would fill the CPUs.
constexpr const char* kPortName = "efa:1";

class Crowd final : public wire::Peer::Service {
 public:
  Crowd(const std::string& daemon, std::shared_ptr<const libfabric::Library> library,
        std::vector<libfabric::Info> devices)
      : daemon_(
            wire::Peer::NewStub(grpc::CreateChannel(daemon, grpc::InsecureChannelCredentials()))),
        library_(std::move(library)),
        devices_(std::move(devices)) {}

  absl::Status Join() {
    std::vector<int> ports(devices_.size());
    grpc::ServerBuilder builder;
    for (int& port : ports) {
      builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
    }
    server_ = builder.RegisterService(this).BuildAndStart();
    if (server_ == nullptr) return Unavailable("it cannot listen");

    wire::Request request;
    request.mutable_hello();
    RDMAD_ASSIGN_OR_RETURN(const wire::Response hello, Ask(0, request));
    daemon_ports_ = hello.ports();
    request.mutable_open_session();
    RDMAD_ASSIGN_OR_RETURN(const wire::Response opened, Ask(0, request));
    const uint64_t session = opened.session_opened().session();
    std::thread(&Crowd::KeepAlive, this, session).detach();
    for (size_t peer = 0; peer < ports.size(); ++peer) {
      wire::Member member;
      *member.mutable_process() = ProcessOf(peer);
      member.set_address(absl::StrCat("127.0.0.1:", ports[peer]));
      wire::Write& write = *request.mutable_write();
      write.set_session(session);
      write.set_key(catalog::FormatKey(catalog::MemberKey{member.process().node()}));
      write.set_value(member.SerializeAsString());
      write.set_leased(true);
      RDMAD_RETURN_IF_ERROR(Ask(peer, request).status());
    }
    return absl::OkStatus();
  }

  absl::Status ReadAll() {
    std::atomic<size_t> next = 0;
    const auto read_some = [&] {
      for (size_t peer = next++; peer < devices_.size(); peer = next++) {
        RDMAD_RETURN_IF_ERROR(WithContext(Read(peer), ProcessOf(peer).node()));
      }
      return absl::OkStatus();
    };
    std::array<std::future<absl::Status>, kReadersAtOnce> readers;
    for (auto& reader : readers) reader = std::async(std::launch::async, read_some);
    absl::Status result;
    for (auto& reader : readers) result.Update(reader.get());
    return result;
  }

  grpc::Status Call(grpc::ServerContext* /*context*/, const wire::Request* request,
                    wire::Response* response) override {
    const size_t peer = request->to().incarnation() - 1;
    if (peer >= devices_.size()) return {grpc::NOT_FOUND, "there is no such peer"};
    if (request->has_hello()) {
      wire::Ports& ports = *response->mutable_ports();
      ports.set_node(request->to().node());
      ports.set_incarnation(request->to().incarnation());
      *ports.add_ports() = daemon_ports_.ports(0);
      ports.mutable_ports(0)->set_name(kPortName);
    }
    for (const std::string& address : request->call_back().addresses()) {
      response->mutable_called_back()->add_attempts()->set_address(address);
    }
    if (!request->has_connect()) return grpc::Status::OK;
    const absl::StatusOr<wire::Connected> connected = Admit(peer, request->connect());
    if (!connected.ok()) return {grpc::UNAVAILABLE, connected.status().ToString()};
    *response->mutable_connected() = *connected;
    return grpc::Status::OK;
  }

 private:
  static wire::Process ProcessOf(size_t peer) {
    wire::Process process;
    process.set_node(absl::StrCat("peer-", peer));
    process.set_incarnation(peer + 1);
    return process;
  }

  absl::StatusOr<wire::Response> Ask(size_t peer, wire::Request request) const {
    request.set_protocol(rpc::kPeerProtocol);
    request.set_cluster("default");
    *request.mutable_from() = ProcessOf(peer);
    if (request.has_connect()) request.mutable_to()->set_node(daemon_ports_.node());
    grpc::ClientContext context;
    wire::Response response;
    const grpc::Status result = daemon_->Call(&context, request, &response);
    if (!result.ok()) return Unavailable("%s", result.error_message());
    return response;
  }

  void KeepAlive(uint64_t session) const {
    wire::Request request;
    request.mutable_watch()->set_session(session);
    while (Ask(0, request).ok()) absl::SleepFor(absl::Milliseconds(500));
  }

  absl::StatusOr<std::shared_ptr<Port>> Open(size_t peer) const {
    RDMAD_ASSIGN_OR_RETURN(const auto domain, libfabric::Domain::Open(library_, devices_[peer]));
    return libfabric::OpenPort(domain, {{.name = kPortName}, kDefaultStallTimeout}, ledger_);
  }

  absl::StatusOr<wire::Connected> Admit(size_t peer, const wire::Connect& request) {
    RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<Port> port, Open(peer));
    RDMAD_ASSIGN_OR_RETURN(const Slice pattern, NewProbePattern(kProbeBytes, peer + 1));
    RDMAD_ASSIGN_OR_RETURN(
        fabric::Welcome welcome,
        fabric::Welcome::Make(*port, pattern, peer + 1, request.reader_address()));
    const MutexLock lock(mutex_);
    if (holders_.size() == kHoldersOpen) holders_.pop_front();
    return holders_.emplace_back(port, std::move(welcome)).second.answer;
  }

  absl::Status Read(size_t peer) const {
    RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<Port> port, Open(peer));
    RDMAD_ASSIGN_OR_RETURN(const std::unique_ptr<Channel> channel, port->Dial(1));
    wire::Request request;
    request.mutable_connect()->set_holder_port(daemon_ports_.ports(0).name());
    request.mutable_connect()->set_reader_port(kPortName);
    request.mutable_connect()->set_reader_address(channel->address());
    RDMAD_ASSIGN_OR_RETURN(const wire::Response response, Ask(peer, request));
    const wire::Connected& connected = response.connected();
    if (connected.has_obstacle()) return Unavailable("%s", connected.obstacle().message());
    RDMAD_RETURN_IF_ERROR(channel->Connect(connected.holder_address(), ""));
    std::promise<absl::Status> promise;
    std::future<absl::Status> result = promise.get_future();
    Probe(
        *port, *channel, fabric::FromWire(connected.probe()),
        [promise = std::move(promise)](const absl::Status& read) mutable {
          promise.set_value(read);
        },
        connected.signature());
    return result.get();
  }

  const std::unique_ptr<wire::Peer::Stub> daemon_;
  const std::shared_ptr<const libfabric::Library> library_;
  const std::vector<libfabric::Info> devices_;
  const std::shared_ptr<PinLedger> ledger_ = std::make_shared<PinLedger>(kGiB);
  std::unique_ptr<grpc::Server> server_;
  wire::Ports daemon_ports_;
  Mutex mutex_;
  std::deque<std::pair<std::shared_ptr<Port>, fabric::Welcome>> holders_ ABSL_GUARDED_BY(mutex_);
};

void Say(const absl::Status& result, const char* word) {
  std::cout << (result.ok() ? word : absl::StrCat("error: ", result.message())) << '\n'
            << std::flush;
}

absl::Status Run(const std::string& daemon) {
  libfabric::VetEnvironment(libfabric::kEfa);
  prctl(PR_SET_TIMERSLACK, kTimerSlackNanoseconds);
  RDMAD_ASSIGN_OR_RETURN(const auto library, libfabric::Library::Load());
  RDMAD_ASSIGN_OR_RETURN(auto devices, library->ListDomains(libfabric::kEfa, /*for_gpus=*/false));
  Crowd crowd(daemon, library, std::move(devices));
  Say(crowd.Join(), "joined");
  for (std::string line; std::getline(std::cin, line);) Say(crowd.ReadAll(), "read");
  std::_Exit(0);
}

}  // namespace
}  // namespace rdmad::test

int main(int count, char** arguments) {
  if (count == 2) rdmad::test::Say(rdmad::test::Run(arguments[1]), "");
  return 1;
}
