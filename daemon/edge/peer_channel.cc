#include "daemon/edge/peer_channel.h"

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <poll.h>

#include <cerrno>
#include <utility>

#include "common/pem.h"
#include "common/status.h"
#include "daemon/edge/completion_loop.h"
#include "daemon/edge/grpc_security.h"
#include "transports/tcp/own_user.h"

namespace rdmad::edge {

std::shared_ptr<PeerChannel> PeerChannel::ToAnyone(const HostPort& peer, const TlsFolder* tls) {
  return std::make_shared<PeerChannel>(OpenChannel(peer, tls, kDaemonDnsName, kMaxPeerMessageBytes),
                                       UniqueFd());
}

absl::StatusOr<std::shared_ptr<PeerChannel>> PeerChannel::ToOwnUser(const HostPort& peer,
                                                                    absl::Duration timeout) {
  RDMAD_ASSIGN_OR_RETURN(UniqueFd socket, tcp::ConnectToOwnUser(peer, timeout));
  const int for_grpc = fcntl(socket.get(), F_DUPFD_CLOEXEC, 0);
  if (for_grpc < 0) return ErrnoError(errno, "copying a socket");
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxPeerMessageBytes);
  return std::make_shared<PeerChannel>(
      grpc::CreateCustomInsecureChannelFromFd(peer.ToString(), for_grpc, arguments),
      std::move(socket));
}

PeerChannel::PeerChannel(const std::shared_ptr<grpc::Channel>& channel, UniqueFd socket)
    : socket_(std::move(socket)), stub_(channel) {}

bool PeerChannel::IsUsable() const {
  pollfd state = {.fd = socket_.get(), .events = POLLRDHUP};
  return !socket_.valid() || poll(&state, 1, 0) == 0;
}

}  // namespace rdmad::edge
