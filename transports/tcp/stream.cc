#include "transports/tcp/stream.h"

#include "common/status.h"
#include "transports/tcp/socket.h"

namespace rdmad::tcp {
namespace {

class ClearStream final : public Stream {
 public:
  explicit ClearStream(UniqueFd socket) : Stream(std::move(socket)) {}

  absl::StatusOr<size_t> Send(std::span<const std::byte> data, bool more) override {
    return SendSome(fd(), data, more);
  }

  absl::StatusOr<size_t> SendSlice(const Slice& slice) override {
    return SendFileSome(fd(), slice.segment->fd(), slice.offset_bytes, slice.size_bytes);
  }

  absl::StatusOr<size_t> Receive(std::span<std::byte> data) override {
    return ReceiveSome(fd(), data);
  }

  Poller::Next WaitFor(Poller::Next wanted) const override { return wanted; }
};

}  // namespace

absl::Status CheckOnHost(const Slice& slice) {
  if (slice.segment == nullptr || slice.segment->gpu() == nullptr) return absl::OkStatus();
  return InvalidArgument("TCP moves only host memory");
}

std::unique_ptr<Stream> NewClearStream(UniqueFd socket) {
  return std::make_unique<ClearStream>(std::move(socket));
}

}  // namespace rdmad::tcp
