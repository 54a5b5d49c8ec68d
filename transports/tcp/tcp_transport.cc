#include "transports/tcp/tcp_transport.h"

#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "transports/fixed_record.h"
#include "transports/source_channel.h"
#include "transports/tcp/grant_table.h"
#include "transports/tcp/own_user.h"
#include "transports/tcp/read_stream.h"
#include "transports/tcp/server.h"
#include "transports/tcp/socket.h"

namespace rdmad {
namespace {

constexpr const char* kName = "tcp";
constexpr absl::Duration kConnectTimeout = absl::Seconds(3);

const char* DescribeTls(const TcpOptions& options) { return options.tls ? ", TLS 1.3" : ""; }

class TcpPort final : public Port, public std::enable_shared_from_this<TcpPort> {
 public:
  TcpPort(TcpOptions options, const SocketAddress& bound,
          std::vector<std::unique_ptr<Poller>> pollers, std::unique_ptr<Poller> acceptor,
          std::shared_ptr<Listener> listener)
      : options_(std::move(options)),
        bound_(bound),
        info_{.name = kName,
              .link_layer = "IP",
              .detail =
                  absl::StrCat("data port ", bound.ToHostPort().ToString(), DescribeTls(options_)),
              .fills_cache = true,
              .silence = Problem::kDataPortUnreachable},
        pollers_(std::move(pollers)),
        acceptor_(std::move(acceptor)) {
    acceptor_->Wake(tcp::NewServer(
        std::move(listener), grants_, options_.tls,
        [this](auto connection) { NextPoller(next_incoming_).Wake(std::move(connection)); }));
  }

  const PortInfo& info() const override { return info_; }

  std::string LoopbackHost() const override {
    return bound_.IsWildcard() ? "127.0.0.1" : bound_.ToHostPort().host;
  }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int lanes) override;

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    if (reader_address != kName) return InvalidArgument("the peer's address is not a TCP reader's");
    Grant greeting = grants_->Add({});
    return Accepted{EncodeRecord(tcp::HolderAddress{bound_.ToHostPort().port,
                                                    greeting.remote.address, greeting.remote.key}),
                    std::move(greeting.hold)};
  }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    RDMAD_RETURN_IF_ERROR(tcp::CheckOnHost(slice));
    return grants_->Add(std::move(slice));
  }

  const TcpOptions& options() const { return options_; }
  Poller& PollerForNewStream() { return NextPoller(next_outgoing_); }

 private:
  Poller& NextPoller(std::atomic<size_t>& turn) { return *pollers_[turn++ % pollers_.size()]; }

  const TcpOptions options_;
  const SocketAddress bound_;
  const PortInfo info_;
  const std::shared_ptr<tcp::GrantTable> grants_ = std::make_shared<tcp::GrantTable>();
  std::atomic<size_t> next_incoming_ = 0;
  std::atomic<size_t> next_outgoing_ = 0;
  const std::vector<std::unique_ptr<Poller>> pollers_;

  // Separate from `pollers_`, so that new readers do not queue behind encryption. Declared after
  // them, because it hands them connections and so must stop first.
  const std::unique_ptr<Poller> acceptor_;
};

class TcpChannel final : public SourceChannel {
 public:
  explicit TcpChannel(TcpPort& port) : SourceChannel(port.shared_from_this()), port_(port) {}

  std::string address() const override { return kName; }

  absl::Status Connect(const std::string& holder_address, const std::string& holder_host) override {
    RDMAD_ASSIGN_OR_RETURN(const auto holder, DecodeRecord<tcp::HolderAddress>(holder_address));
    const HostPort endpoint = {holder_host, static_cast<uint16_t>(holder.port)};
    const auto connect = port_.options().on_stranger ? tcp::ConnectToOwnUser : tcp::Connect;
    for (int i = 0; i < port_.options().streams; ++i) {
      absl::StatusOr<UniqueFd> socket = connect(endpoint, kConnectTimeout);
      if (!socket.ok()) {
        return Diagnose(Problem::kDataPortUnreachable,
                        Unavailable("cannot reach data port %s (%s)", endpoint.ToString(),
                                    socket.status().message()));
      }
      RDMAD_ASSIGN_OR_RETURN(
          auto stream,
          tcp::OpenStream(*std::move(socket), port_.options().tls.get(), tcp::Tls::Role::kReader));
      auto source =
          std::make_shared<tcp::ReadStream>(std::move(stream), port_.options().stall_timeout);
      // If the greeting fails, so does the stream, and the next read reports why.
      source->Submit({{holder.address, holder.key}, Slice{}, [](const absl::Status&) {}});
      AddLane(std::move(source), std::bind_front(&Poller::Wake, &port_.PollerForNewStream()));
    }
    return absl::OkStatus();
  }

  ChannelInfo Inspect() const override {
    return {absl::StrCat(port_.options().streams, " streams", DescribeTls(port_.options()))};
  }

 private:
  TcpPort& port_;
};

absl::StatusOr<std::unique_ptr<Channel>> TcpPort::Dial(int /*lanes*/) {
  return std::make_unique<TcpChannel>(*this);
}

class TcpTransport final : public Transport {
 public:
  TcpTransport(TcpOptions options, UniqueFd listener)
      : options_(std::move(options)),
        listener_(std::make_shared<Listener>(std::move(listener), Listener::WhenShort::kWait,
                                             options_.on_stranger)) {}

  std::string name() const override { return kName; }

  absl::StatusOr<std::vector<PortInfo>> Discover() override {
    return std::vector<PortInfo>{{.name = kName}};
  }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& /*port_name*/,
                                             PortFailed /*on_failure*/) override {
    RDMAD_ASSIGN_OR_RETURN(const SocketAddress bound, tcp::LocalAddress(listener_->fd()));
    std::vector<std::unique_ptr<Poller>> pollers(static_cast<size_t>(options_.threads));
    for (std::unique_ptr<Poller>& poller : pollers) {
      RDMAD_ASSIGN_OR_RETURN(poller, Poller::Start("rdmad-tcp"));
    }
    RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<Poller> acceptor, Poller::Start("rdmad-accept"));
    return std::make_shared<TcpPort>(options_, bound, std::move(pollers), std::move(acceptor),
                                     listener_);
  }

 private:
  const TcpOptions options_;
  const std::shared_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> NewTcpTransport(const TcpOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(UniqueFd listener, tcp::Listen(options.listen));
  return std::make_unique<TcpTransport>(options, std::move(listener));
}

}  // namespace rdmad
