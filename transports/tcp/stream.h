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

  // The next call must start with the bytes that this call did not take. With `more`, the bytes
  // taken may be held back to share a packet with the next call's.
  virtual absl::StatusOr<size_t> Send(std::span<const std::byte> data, bool more) = 0;

  // Like Send, by the fastest way for a segment. The slice must be in host memory.
  virtual absl::StatusOr<size_t> SendSlice(const Slice& slice) = 0;

  virtual absl::StatusOr<size_t> Receive(std::span<std::byte> data) = 0;

  // Returns the socket event to wait for so that the stream becomes `wanted`. The two differ during
  // a handshake, and while the stream buffers bytes in either direction. The next Send or Receive
  // moves such bytes on.
  virtual Poller::Next WaitFor(Poller::Next wanted) const = 0;

 protected:
  explicit Stream(UniqueFd socket) : socket_(std::move(socket)) {}

 private:
  const UniqueFd socket_;
};

// Returns an error for a slice on a GPU, which the CPU cannot access.
absl::Status CheckOnHost(const Slice& slice);

// Sends slices with sendfile, so that their bytes never pass through user space.
std::unique_ptr<Stream> NewClearStream(UniqueFd socket);

}  // namespace rdmad::tcp
