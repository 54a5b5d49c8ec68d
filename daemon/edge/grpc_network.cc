#include "daemon/edge/grpc_network.h"

#include <algorithm>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "common/answered.h"
#include "common/descriptors.h"
#include "common/host_port.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "common/units.h"
#include "daemon/edge/completion_loop.h"
#include "daemon/edge/grpc_security.h"
#include "daemon/edge/peer_channel.h"
#include "daemon/rpc/other_user.h"
#include "transports/tcp/own_user.h"

namespace rdmad::edge {
namespace {

// Dialers connect only within this host, which is immediate unless the listener's queue is full.
constexpr int kDialThreads = 4;
constexpr absl::Duration kLongestDial = absl::Seconds(1);

// `rdmactl peers` calls every member. Only this many channels that have carried nothing but such
// calls are kept (BOUNDED).
constexpr size_t kMostPassingChannels = 64;

bool IsPassing(const wire::Request& request) {
  return request.has_ping() || request.has_hello() || request.has_connect() ||
         request.has_disconnect();
}

class GrpcNetwork final : public rpc::Network {
 public:
  GrpcNetwork(const TlsFolder* tls, bool own_user_only)
      : tls_(tls), own_user_only_(own_user_only) {}

  ~GrpcNetwork() override {
    dialers_.Stop();
    {
      const MutexLock lock(mutex_);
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
    auto call = std::make_unique<Pending>();
    call->address = address;
    call->peer = *peer;
    call->timeout = timeout;
    call->reply = std::move(reply);
    call->context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    // Use a separate channel only if descriptors are free, since a shortage here must not count
    // against the callee.
    call->is_apart = request.ping().afresh() && tls_ != nullptr &&
                     CheckDescriptorsFor(DescriptorUse::kConnection).ok();
    if (!call->is_apart) call->channel = FindChannel(address);
    if (call->channel != nullptr || !own_user_only_) return Send(std::move(call), request);
    dialers_.Post([this, call = std::move(call), request = std::move(request)]() mutable {
      call->channel = FindChannel(call->address);  // An earlier call may have made one.
      Send(std::move(call), request);
    });
  }

 private:
  struct Pending {
    std::string address;
    HostPort peer;
    absl::Duration timeout;
    Reply<wire::Response> reply;
    std::shared_ptr<PeerChannel> channel;
    bool is_apart = false;  // Its channel is not shared with other calls.
    grpc::ClientContext context;
    wire::Response response;
    grpc::Status status;
  };

  static absl::Status TimedOut(const Pending& call) {
    return DeadlineExceeded("%s did not answer within %s", call.address,
                            FormatSeconds(call.timeout));
  }

  // Null if no usable channel is cached.
  std::shared_ptr<PeerChannel> FindChannel(const std::string& address) {
    const MutexLock lock(mutex_);
    const auto cached = channels_.find(address);
    return cached != channels_.end() && cached->second->IsUsable() ? cached->second : nullptr;
  }

  // Blocks if `own_user_only_`.
  absl::StatusOr<std::shared_ptr<PeerChannel>> NewChannel(const Pending& call) const {
    // Check first, because gRPC would blame the peer. If this were gRPC's first socket, it would
    // also give up on IPv6.
    if (const absl::Status room = CheckDescriptorsFor(DescriptorUse::kConnection); !room.ok()) {
      return Unavailable("cannot call %s: %s", call.address, room.message());
    }
    if (!own_user_only_) return PeerChannel::ToAnyone(call.peer, tls_);
    const absl::Duration left = absl::FromChrono(call.context.deadline()) - absl::Now();
    if (left <= absl::ZeroDuration()) return TimedOut(call);
    auto channel = PeerChannel::ToOwnUser(call.peer, std::min(left, kLongestDial));
    const absl::Status& failure = channel.status();
    if (failure.ok()) return channel;
    if (absl::IsPermissionDenied(failure) || absl::IsFailedPrecondition(failure)) {
      absl::Status refusal = Unavailable("will not call %s: %s", call.address, failure.message());
      return absl::IsPermissionDenied(failure) ? rpc::BlameOtherUser(std::move(refusal)) : refusal;
    }
    return Unavailable("no daemon answers at %s: %s", call.address, failure.message());
  }

  void Send(std::unique_ptr<Pending> owner, const wire::Request& request) {
    Pending& call = *owner;
    const bool is_new = call.channel == nullptr;
    if (is_new) {
      absl::StatusOr<std::shared_ptr<PeerChannel>> channel = NewChannel(call);
      if (!channel.ok()) return call.reply(channel.status());
      call.channel = *std::move(channel);
    }
    {
      const MutexLock lock(mutex_);
      if (!thread_.joinable())
        thread_ = StartThread("rdmad-peers", [this] { RunCompletions(queue_); });
      if (is_new && !call.is_apart) {
        std::erase_if(channels_, [](const auto& entry) { return !entry.second->IsUsable(); });
        call.channel = channels_.try_emplace(call.address, call.channel).first->second;
        NoteNewChannel(call.address);
      }
      if (!IsPassing(request)) std::erase(passing_, call.address);
      pending_.insert(&call);
    }
    // The reader lives in the call's arena, so dropping it here frees nothing.
    call.channel->stub()
        .AsyncCall(&call.context, request, &queue_)
        ->Finish(&call.response, &call.status,
                 NewTag([this, owner = std::move(owner)](bool) { Complete(*owner); }));
  }

  void NoteNewChannel(const std::string& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::erase(passing_, address);
    passing_.push_back(address);
    if (passing_.size() <= kMostPassingChannels) return;
    channels_.erase(passing_.front());  // Its calls keep it open until they end.
    passing_.pop_front();
  }

  void Complete(Pending& call) {
    const bool unanswered =
        !call.status.ok() && !call.context.GetServerTrailingMetadata().contains(kAnsweredTrailer);
    {
      const MutexLock lock(mutex_);
      pending_.erase(&call);
      // Drop a channel that got no answer. It would back off, or wait on a dead connection, whereas
      // a fresh channel connects at once.
      const auto cached = channels_.find(call.address);
      if (unanswered && cached != channels_.end() && cached->second == call.channel)
        channels_.erase(cached);
    }
    if (unanswered) return ExplainSilence(call);
    call.channel->NoteAnswer();
    if (call.status.ok()) return call.reply(std::move(call.response));
    call.reply(absl::Status(static_cast<absl::StatusCode>(call.status.error_code()),
                            call.status.error_message()));
  }

  void ExplainSilence(Pending& call) {
    if (call.status.error_code() == grpc::DEADLINE_EXCEEDED) return call.reply(TimedOut(call));
    // If a connection that we made ended with no answer, the peer hung up. gRPC words that in many
    // ways, so substitute one that IsHangUp knows.
    const std::string text = call.channel->IsUnproved() ? "failed to connect: Socket closed"
                                                        : call.status.error_message();
    absl::Status failure = Unavailable("no daemon answers at %s: %s", call.address,
                                       ExplainConnectionError(text, tls_, "--tls-dir"));
    if (own_user_only_ || !IsHangUp(text)) return call.reply(failure);
    // Another user's daemon hangs up with no message, so check who owns the port.
    dialers_.Post([peer = call.peer, failure = std::move(failure),
                   reply = std::move(call.reply)]() mutable {
      const absl::Status owner = tcp::CheckNoOtherUserListens(peer);
      if (owner.ok()) return reply(failure);
      reply(
          rpc::BlameOtherUser(Unavailable("%s. Besides, %s", failure.message(), owner.message())));
    });
  }

  const TlsFolder* const tls_;
  const bool own_user_only_;
  grpc::CompletionQueue queue_;
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<PeerChannel>> channels_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> passing_ ABSL_GUARDED_BY(mutex_);  // By address, oldest first.
  std::set<Pending*> pending_ ABSL_GUARDED_BY(mutex_);
  ThreadPool dialers_{"rdmad-dial", kDialThreads};
  // Started by the first call, not earlier: this thread also polls the servers' connections, and
  // must then hand their calls over.
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<rpc::Network> NewGrpcNetwork(const TlsFolder* tls, bool own_user_only) {
  return std::make_unique<GrpcNetwork>(tls, own_user_only);
}

}  // namespace rdmad::edge
