#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "common/poller.h"
#include "common/unique_fd.h"
#include "transports/segment.h"

namespace rdmad::tcp {

// The bytes of one data connection, in clear or under TLS. No call blocks: each returns how many
// bytes moved, which is zero when the connection is not ready. An error is final.
//
// Use it on a poller's thread, which SIGPIPE does not reach.
class Stream {
 public:
  virtual ~Stream() = default;

  int fd() const { return socket_.get(); }

  // Bytes that were not taken must begin the next call. With `more`, those that were may wait for
  // the next call's, to share a packet.
  virtual absl::StatusOr<size_t> Send(std::span<const std::byte> data, bool more) = 0;

  // As Send, by the fastest way for a segment, which must be in host memory.
  virtual absl::StatusOr<size_t> SendSlice(const Slice& slice) = 0;

  virtual absl::StatusOr<size_t> Receive(std::span<std::byte> data) = 0;

  // What the socket must become before the stream can be as `wanted`. The two differ during a
  // handshake, and while the stream holds bytes of either direction. The next Send or Receive
  // moves those on.
  virtual Poller::Next WaitFor(Poller::Next wanted) const = 0;

 protected:
  explicit Stream(UniqueFd socket) : socket_(std::move(socket)) {}

 private:
  const UniqueFd socket_;
};

// An error for a slice on a GPU, whose addresses the CPU cannot follow.
absl::Status CheckOnHost(const Slice& slice);

// Sends slices with sendfile, so that their bytes never pass through user space.
std::unique_ptr<Stream> NewClearStream(UniqueFd socket);

}  // namespace rdmad::tcp
