#include "daemon/edge/grpc_network.h"

#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "common/answered.h"
#include "common/host_port.h"
#include "common/pem.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "common/units.h"
#include "daemon/edge/completion_loop.h"
#include "daemon/edge/grpc_security.h"
#include "daemon/wire/peer.grpc.pb.h"

namespace rdmad {
namespace {

using Stub = wire::Peer::Stub;

class GrpcNetwork final : public Network {
 public:
  explicit GrpcNetwork(const TlsFolder* tls) : tls_(tls) {}

  ~GrpcNetwork() override {
    {
      const std::scoped_lock lock(mutex_);
      for (Pending* call : pending_) call->context.TryCancel();
    }
    queue_.Shutdown();
    if (thread_.joinable()) thread_.join();
    RunCompletions(queue_);
  }

  void Call(const std::string& address, wire::Request request, absl::Duration timeout,
            Reply<wire::Response> reply) override {
    const absl::StatusOr<HostPort> peer = HostPort::Parse(address);
    if (!peer.ok()) return reply(Unavailable("%s", peer.status().message()));
    auto owner = std::make_unique<Pending>();
    Pending& call = *owner;
    call.address = address;
    call.timeout = timeout;
    call.reply = std::move(reply);
    call.context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    {
      const std::scoped_lock lock(mutex_);
      if (!thread_.joinable())
        thread_ = StartThread("rdmad-peers", [this] { RunCompletions(queue_); });
      std::shared_ptr<Stub>& stub = stubs_[address];
      if (stub == nullptr) {
        stub = wire::Peer::NewStub(OpenChannel(*peer, tls_, kDaemonDnsName, kMaxPeerMessageBytes));
      }
      call.stub = stub;
      pending_.insert(&call);
    }
    // The reader lives in the call's arena, so letting go of it here frees nothing.
    call.stub->AsyncCall(&call.context, request, &queue_)
        ->Finish(&call.response, &call.status,
                 NewTag([this, owner = std::move(owner)](bool) { Complete(*owner); }));
  }

 private:
  struct Pending {
    std::string address;
    absl::Duration timeout;
    Reply<wire::Response> reply;
    std::shared_ptr<Stub> stub;
    grpc::ClientContext context;
    wire::Response response;
    grpc::Status status;
  };

  void Complete(Pending& call) {
    const bool unanswered =
        !call.status.ok() && !call.context.GetServerTrailingMetadata().contains(kAnsweredTrailer);
    {
      const std::scoped_lock lock(mutex_);
      pending_.erase(&call);
      // A fresh channel connects at once. This one would back off, or wait on a dead connection.
      const auto cached = stubs_.find(call.address);
      if (unanswered && cached != stubs_.end() && cached->second == call.stub) stubs_.erase(cached);
    }
    if (call.status.ok()) return call.reply(std::move(call.response));
    if (!unanswered) {
      return call.reply(absl::Status(static_cast<absl::StatusCode>(call.status.error_code()),
                                     call.status.error_message()));
    }
    if (call.status.error_code() == grpc::DEADLINE_EXCEEDED) {
      return call.reply(DeadlineExceeded("%s did not answer within %s", call.address,
                                         FormatSeconds(call.timeout)));
    }
    call.reply(Unavailable("no daemon answers at %s: %s", call.address,
                           ExplainConnectionError(call.status.error_message(), tls_, "--tls-dir")));
  }

  const TlsFolder* const tls_;
  grpc::CompletionQueue queue_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Stub>> stubs_;
  std::set<Pending*> pending_;
  // From the first call on. It polls the servers' connections too, and has to hand their calls
  // over.
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Network> NewGrpcNetwork(const TlsFolder* tls) {
  return std::make_unique<GrpcNetwork>(tls);
}

}  // namespace rdmad
