#pragma once

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/host_port.h"
#include "common/unique_fd.h"
#include "daemon/edge/tls_folder.h"
#include "daemon/wire/peer.grpc.pb.h"

namespace rdmad::edge {

// A gRPC channel to one peer's control port. Thread-safe.
class PeerChannel {
 public:
  // Connects to whoever answers, which must have a valid certificate if `tls` is set. Does not
  // block: gRPC connects on the first call, and reconnects when it needs to.
  static std::shared_ptr<PeerChannel> ToAnyone(const HostPort& peer, const TlsFolder* tls);

  // Makes one connection, whose other end must belong to this daemon's user. Blocks. The channel
  // never reconnects, since another user may have the port by then.
  static absl::StatusOr<std::shared_ptr<PeerChannel>> ToOwnUser(const HostPort& peer,
                                                                absl::Duration timeout);

  PeerChannel(const std::shared_ptr<grpc::Channel>& channel, UniqueFd socket);

  wire::Peer::Stub& stub() { return stub_; }

  // False once a ToOwnUser channel's connection has closed.
  bool IsUsable() const;

  // Whether this is a ToOwnUser channel that has had no answer yet. A failure is then really a
  // failure to connect, though gRPC would not call it that.
  bool IsUnproved() const { return socket_.valid() && !answered_; }
  void NoteAnswer() { answered_ = true; }

 private:
  const UniqueFd socket_;  // A duplicate of gRPC's socket, for a ToOwnUser channel.
  wire::Peer::Stub stub_;
  std::atomic<bool> answered_ = false;
};

}  // namespace rdmad::edge
