#include "transports/tcp/server.h"

#include <sys/socket.h>

#include <atomic>
#include <deque>
#include <utility>

#include "common/clock.h"
#include "common/status.h"
#include "transports/tcp/protocol.h"
#include "transports/tcp/socket.h"

namespace rdmad::tcp {
namespace {

// A connection is a stranger until it names a valid grant. Strangers time out soon, and the oldest
// is dropped when there are too many, so that they can neither use up descriptors nor shut readers
// out. The same limits cover TLS handshakes, which come first.
constexpr absl::Duration kStrangerTimeout = absl::Seconds(10);
constexpr size_t kMaxStrangers = 512;

// A stranger younger than this is not dropped. In a burst of readers, later ones wait instead of
// cutting off a handshake.
constexpr absl::Duration kStrangerGrace = absl::Seconds(3);

class Connection final : public Poller::Source {
 public:
  Connection(std::unique_ptr<Stream> stream, std::shared_ptr<const GrantTable> grants)
      : stream_(std::move(stream)), grants_(std::move(grants)) {}

  int fd() const override { return stream_->fd(); }

  Poller::Next Step() override {
    if (!trusted_ && age() > kStrangerTimeout) return Poller::Next::kFinished;
    // One call for each step, so that a fast reader cannot starve the poller's other connections.
    const absl::Status status = request_received_ < sizeof(request_) ? Receive() : Send();
    if (!status.ok()) return Poller::Next::kFinished;
    return stream_->WaitFor(request_received_ < sizeof(request_) ? Poller::Next::kReadable
                                                                 : Poller::Next::kWritable);
  }

  // Thread-safe.
  bool trusted() const { return trusted_; }
  absl::Duration age() const { return MonotonicNow() - accepted_; }
  void Disconnect() const { shutdown(fd(), SHUT_RDWR); }

 private:
  absl::Status Receive() {
    RDMAD_ASSIGN_OR_RETURN(const size_t received,
                           stream_->Receive(BytesOf(request_).subspan(request_received_)));
    request_received_ += received;
    if (request_received_ < sizeof(request_)) return absl::OkStatus();
    if (request_.magic != kRequestMagic) return InvalidArgument("not our protocol");

    slice_ = grants_->Find({request_.address, request_.key});
    const std::shared_ptr<const Slice> slice = slice_.lock();
    const bool granted =
        slice != nullptr && slice->Contains(request_.start_bytes, request_.size_bytes);
    response_ = granted ? Response::kGranted : Response::kRefused;
    if (granted) trusted_ = true;
    response_sent_ = 0;
    data_sent_ = 0;
    return Send();
  }

  absl::Status Send() {
    const bool has_data = response_ == Response::kGranted && request_.size_bytes > 0;
    if (response_sent_ < sizeof(response_)) {
      RDMAD_ASSIGN_OR_RETURN(const size_t sent,
                             stream_->Send(BytesOf(response_).subspan(response_sent_), has_data));
      response_sent_ += sent;
      if (response_sent_ < sizeof(response_)) return absl::OkStatus();
    }
    if (has_data) {
      const std::shared_ptr<const Slice> slice = slice_.lock();
      if (slice == nullptr) return Aborted("the grant ended");
      const Slice rest =
          slice->Part(request_.start_bytes + data_sent_, request_.size_bytes - data_sent_);
      RDMAD_ASSIGN_OR_RETURN(const size_t sent, stream_->SendSlice(rest));
      data_sent_ += sent;
      if (data_sent_ < request_.size_bytes) return absl::OkStatus();
    }
    request_received_ = 0;
    return absl::OkStatus();
  }

  const std::unique_ptr<Stream> stream_;
  const std::shared_ptr<const GrantTable> grants_;
  const absl::Time accepted_ = MonotonicNow();
  std::atomic<bool> trusted_ = false;

  Request request_;
  size_t request_received_ = 0;
  Response response_ = Response::kRefused;
  size_t response_sent_ = 0;
  std::weak_ptr<const Slice> slice_;
  uint64_t data_sent_ = 0;
};

class Server final : public Poller::Source {
 public:
  Server(std::shared_ptr<Listener> listener, std::shared_ptr<const GrantTable> grants,
         std::shared_ptr<Tls> tls, Dispatch dispatch)
      : listener_(std::move(listener)),
        grants_(std::move(grants)),
        tls_(std::move(tls)),
        dispatch_(std::move(dispatch)) {}

  int fd() const override { return listener_->fd(); }

  Poller::Next Step() override {
    if (!CanMakeRoom()) return Poller::Next::kTick;
    auto [socket, next] = listener_->Accept();
    if (!socket.valid()) return next;
    Tune(socket.get());
    auto stream = OpenStream(std::move(socket), tls_.get(), Tls::Role::kHolder);
    if (!stream.ok())
      return Poller::Next::kReadable;  // The reader sees it close, and reports that.
    auto connection = std::make_shared<Connection>(*std::move(stream), grants_);
    Admit(connection);
    dispatch_(std::move(connection));
    return Poller::Next::kReadable;
  }

 private:
  bool CanMakeRoom() {
    std::erase_if(strangers_, [](const std::weak_ptr<Connection>& entry) {
      const std::shared_ptr<Connection> stranger = entry.lock();
      return stranger == nullptr || stranger->trusted();
    });
    if (strangers_.size() < kMaxStrangers) return true;
    const std::shared_ptr<Connection> oldest = strangers_.front().lock();
    return oldest == nullptr || oldest->age() > kStrangerGrace;
  }

  void Admit(const std::shared_ptr<Connection>& connection) {
    if (strangers_.size() == kMaxStrangers) {
      if (const auto oldest = strangers_.front().lock()) oldest->Disconnect();
      strangers_.pop_front();
    }
    strangers_.push_back(connection);
  }

  const std::shared_ptr<Listener> listener_;
  const std::shared_ptr<const GrantTable> grants_;
  const std::shared_ptr<Tls> tls_;
  const Dispatch dispatch_;
  std::deque<std::weak_ptr<Connection>> strangers_;
};

}  // namespace

std::shared_ptr<Poller::Source> NewServer(std::shared_ptr<Listener> listener,
                                          std::shared_ptr<const GrantTable> grants,
                                          std::shared_ptr<Tls> tls, Dispatch dispatch) {
  return std::make_shared<Server>(std::move(listener), std::move(grants), std::move(tls),
                                  std::move(dispatch));
}

}  // namespace rdmad::tcp
