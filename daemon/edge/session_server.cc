#include "daemon/edge/session_server.h"

#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/descriptor_message.h"
#include "daemon/limits.h"
#include "daemon/log.h"
#include "daemon/node.h"
#include "daemon/store/memory.h"

namespace rdmad {
namespace {

ucred IdentifyClient(int socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer : ucred();
}

// The ID is zero for a process that our PID namespace cannot see.
std::string DescribeClient(const ucred& peer) {
  return peer.pid == 0 ? "a client in another container" : absl::StrCat("pid ", peer.pid);
}

class Session final : public Poller::Source, public std::enable_shared_from_this<Session> {
 public:
  Session(UniqueFd socket, const NodeContext& node, std::shared_ptr<const void> seat)
      : socket_(std::move(socket)),
        node_(node),
        id_{node.runtime.Random()},
        seat_(std::move(seat)) {
    const ucred peer = IdentifyClient(fd());
    OpenSession(node_, {id_, DescribeClient(peer), peer.uid});
    v1::Greeting greeting;
    greeting.set_session(static_cast<uint64_t>(id_));
    Send({greeting.SerializeAsString()});
  }

  int fd() const override { return socket_.get(); }

  Poller::Next Step() override {
    const absl::StatusOr<std::optional<DescriptorMessage>> message = ReceiveMessage(fd());
    if (message.ok() && !message->has_value()) return Poller::Next::kReadable;
    v1::MapRequest request;
    // One request at a time, so that a client cannot flood a mailbox (BOUNDED).
    if (!message.ok() || !request.ParseFromString((*message)->payload) ||
        answering_.exchange(true)) {
      CloseSession(node_, id_);
      return Poller::Next::kFinished;
    }
    node_.memory.Send(&Memory::Map, id_, std::move(request),
                      Reply<DescriptorMessage>([self = shared_from_this()](const auto& answer) {
                        self->answering_ = false;
                        if (answer.ok()) self->Send(*answer);
                      }));
    return Poller::Next::kReadable;
  }

 private:
  // A client that misses an answer times out. Its loans are not ours to end (PINNED).
  void Send(const DescriptorMessage& message) const { SendMessage(fd(), message).IgnoreError(); }

  const UniqueFd socket_;
  const NodeContext& node_;
  const SessionId id_;
  const std::shared_ptr<const void> seat_;
  std::atomic<bool> answering_ = false;
};

class Listener final : public Poller::Source {
 public:
  Listener(int socket, const NodeContext& node, Poller& poller)
      : socket_(socket), node_(node), poller_(poller) {}

  int fd() const override { return socket_; }

  Poller::Next Step() override {
    UniqueFd socket(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    // Out of descriptors, the listener stays readable; waiting for a tick avoids a busy loop.
    if (!socket.valid()) return errno == EAGAIN ? Poller::Next::kReadable : Poller::Next::kTick;
    if (std::cmp_greater(seats_.use_count(), kMaxSessions)) {
      LogWarning("refused %s: %d clients are connected",
                 DescribeClient(IdentifyClient(socket.get())), kMaxSessions);
    } else {
      poller_.Wake(std::make_shared<Session>(std::move(socket), node_, seats_));
    }
    return Poller::Next::kReadable;
  }

 private:
  const int socket_;
  const NodeContext& node_;
  Poller& poller_;
  const std::shared_ptr<const void> seats_ = std::make_shared<char>();  // Each session holds one.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Poller>> StartSessionServer(int listener, const NodeContext& node) {
  RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<Poller> poller, Poller::Start("rdmad-sessions"));
  poller->Wake(std::make_shared<Listener>(listener, node, *poller));
  return poller;
}

}  // namespace rdmad
