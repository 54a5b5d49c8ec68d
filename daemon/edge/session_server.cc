#include "daemon/edge/session_server.h"

#include <sys/socket.h>

#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/descriptor_message.h"
#include "daemon/api/node.h"
#include "daemon/edge/capacity.h"
#include "daemon/memory/memory.h"

namespace rdmad::edge {
namespace {

ucred IdentifyClient(int socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer : ucred();
}

// The pid is zero for a process that our PID namespace cannot see.
std::string DescribeClient(const ucred& peer) {
  return peer.pid == 0 ? "a client in another container" : absl::StrCat("pid ", peer.pid);
}

class Session final : public Poller::Source, public std::enable_shared_from_this<Session> {
 public:
  Session(UniqueFd socket, const api::NodeHandle& node, Capacity::Seat seat)
      : socket_(std::move(socket)),
        node_(node),
        id_{node.runtime.Random()},
        seat_(std::move(seat)) {
    const ucred peer = IdentifyClient(fd());
    api::OpenSession(node_, {id_, DescribeClient(peer), peer.uid});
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
      api::CloseSession(node_, id_);
      node_.node.mailbox()->Post(
          [seat = seat_] {});  // Keeps the seat until the actors have heard (BOUNDED).
      return Poller::Next::kFinished;
    }
    node_.memory.Send(&memory::Memory::Map, id_, std::move(request),
                      Reply<DescriptorMessage>([self = shared_from_this()](const auto& answer) {
                        self->answering_ = false;
                        if (answer.ok()) self->Send(*answer);
                      }));
    return Poller::Next::kReadable;
  }

 private:
  // Errors are ignored: a client that misses an answer times out, and closing its session would end
  // loans that it may still use (PINNED).
  void Send(const DescriptorMessage& message) const { SendMessage(fd(), message).IgnoreError(); }

  const UniqueFd socket_;
  const api::NodeHandle& node_;
  const SessionId id_;
  const Capacity::Seat seat_;
  std::atomic<bool> answering_ = false;
};

void RefuseSession(int socket, const absl::Status& why) {
  v1::Greeting greeting;
  greeting.set_refusal(std::string(why.message()));
  SendMessage(socket, {greeting.SerializeAsString()}).IgnoreError();
}

}  // namespace

void ServeSessions(std::shared_ptr<Listener> listener, const api::NodeHandle& node,
                   Poller& poller) {
  const auto capacity = std::make_shared<Capacity>(node);
  poller.Wake(capacity);
  poller.Wake(
      std::make_shared<Acceptor>(std::move(listener), [capacity, &node, &poller](UniqueFd socket) {
        absl::StatusOr<Capacity::Seat> seat = capacity->TakeSeat();
        if (!seat.ok()) return RefuseSession(socket.get(), seat.status());
        poller.Wake(std::make_shared<Session>(std::move(socket), node, *std::move(seat)));
      }));
}

}  // namespace rdmad::edge
