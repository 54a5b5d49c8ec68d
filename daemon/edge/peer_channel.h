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

// The way to one peer's control port. Thread-safe.
class PeerChannel {
 public:
  // To whoever answers, and has a certificate if there is `tls`. It does not block: gRPC connects
  // when there is a call, and again when it needs to.
  static std::shared_ptr<PeerChannel> ToAnyone(const HostPort& peer, const TlsFolder* tls);

  // Over one connection, whose other end is this daemon's user. It blocks, and never reconnects,
  // since the port may be someone else's by then.
  static absl::StatusOr<std::shared_ptr<PeerChannel>> ToOwnUser(const HostPort& peer,
                                                                absl::Duration timeout);

  PeerChannel(const std::shared_ptr<grpc::Channel>& channel, UniqueFd socket);

  wire::Peer::Stub& stub() { return stub_; }

  // False once its one connection has closed.
  bool IsUsable() const;

  // Whether a failure now would be a failure to connect, though gRPC would not call it that.
  bool IsUnproved() const { return socket_.valid() && !answered_; }
  void NoteAnswer() { answered_ = true; }

 private:
  const UniqueFd socket_;  // A copy of gRPC's, where there is only one.
  wire::Peer::Stub stub_;
  std::atomic<bool> answered_ = false;
};

}  // namespace rdmad::edge
