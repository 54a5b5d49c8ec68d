#pragma once

#include <cstddef>
#include <string>

#include "common/unique_fd.h"
#include "transports/read_source.h"
#include "transports/tcp/protocol.h"

namespace rdmad::tcp {

// The reader's side of one data connection. It sends requests ahead, and receives each answer
// straight into its target.
class ReadStream final : public ReadSource {
 public:
  ReadStream(UniqueFd socket, absl::Duration stall_timeout);

  int fd() const override { return socket_.get(); }

 private:
  absl::StatusOr<Poller::Next> Advance() override;
  void Quiesce() override;

  absl::Status SendRequests();
  absl::Status Receive();

  const UniqueFd socket_;
  size_t requested_ = 0;  // How many of reads() are in `unsent_` or already sent.
  std::string unsent_;

  // Of the oldest read.
  Response response_ = Response::kRefused;
  size_t response_received_ = 0;
  uint64_t data_received_ = 0;
};

}  // namespace rdmad::tcp
