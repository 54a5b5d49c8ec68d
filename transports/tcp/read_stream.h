#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "transports/read_source.h"
#include "transports/tcp/protocol.h"
#include "transports/tcp/stream.h"

namespace rdmad::tcp {

// The reader's side of one data connection. It pipelines requests, and receives each answer
// straight into its target. A TLS handshake that does not finish counts as a stall.
class ReadStream final : public ReadSource {
 public:
  ReadStream(std::unique_ptr<Stream> stream, absl::Duration stall_timeout);

  int fd() const override { return stream_->fd(); }

 private:
  absl::StatusOr<Poller::Next> Advance() override;
  void Quiesce() override;

  absl::Status SendRequests();
  absl::Status Receive();

  const std::unique_ptr<Stream> stream_;
  size_t requested_ = 0;  // How many of reads() are in `unsent_` or already sent.
  std::string unsent_;

  // The progress of the oldest read.
  Response response_ = Response::kRefused;
  size_t response_received_ = 0;
  uint64_t data_received_ = 0;
};

}  // namespace rdmad::tcp
