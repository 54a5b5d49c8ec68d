#include "tests/sim/sim_transport.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad::test {
namespace {

// Anything smaller is taken for a probe.
constexpr uint64_t kSmallestFlippedBytes = 33 * kKiB;

class SimChannel final : public Channel {
 public:
  SimChannel(SimWire& wire, std::string port, std::string port_address)
      : wire_(wire), port_(std::move(port)), address_(std::move(port_address)) {}
  ~SimChannel() override { failure_->Update(Aborted("the channel was closed")); }

  std::string address() const override { return address_; }
  ChannelInfo Inspect() const override { return {"simulated"}; }
  void Abort(const absl::Status& cause) override { failure_->Update(cause); }

  absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
    loopback_ = holder_address == address_;
    return CheckAddress(holder_address);
  }

  void Read(RemoteSlice source, Slice target, ReadDone done) override {
    wire_.runtime.Later(wire_.longest_read,
                        [&wire = wire_, failure = failure_, loopback = loopback_, port = port_,
                         source, target = std::move(target), done = std::move(done)]() mutable {
                          if ((wire.cut || wire.cut_ports.contains(port)) && !loopback)
                            failure->Update(Unavailable("the wire is cut"));
                          if (failure->ok()) *failure = Copy(wire, source, target);
                          if (failure->ok()) wire.bytes_by_port[port] += target.size_bytes;
                          std::move(done)(*failure);
                        });
  }

  static absl::Status CheckAddress(const std::string& address) {
    return address.starts_with("sim ") ? absl::OkStatus()
                                       : InvalidArgument("not a simulated address");
  }

 private:
  static absl::Status Copy(SimWire& wire, const RemoteSlice& source, const Slice& target) {
    const auto found = wire.grants.find(source.key);
    const std::shared_ptr<const Slice> slice =
        found == wire.grants.end() ? nullptr : found->second.lock();
    if (slice == nullptr || target.size_bytes > slice->size_bytes)
      return Aborted("the read was refused");
    std::memcpy(target.data(), slice->data(), target.size_bytes);
    wire.bytes_read += target.size_bytes;
    if (wire.reads_to_flip > 0 && target.size_bytes >= kSmallestFlippedBytes) {
      --wire.reads_to_flip;
      ++wire.flipped;
      target.data()[wire.runtime.Random() % target.size_bytes] ^= std::byte{1};
    }
    return absl::OkStatus();
  }

  SimWire& wire_;
  const std::string port_;
  const std::string address_;
  bool loopback_ = false;
  const std::shared_ptr<absl::Status> failure_ = std::make_shared<absl::Status>();
};

class SimPort final : public Port {
 public:
  SimPort(SimWire& wire, const std::string& name)
      : wire_(wire),
        address_(absl::StrCat("sim ", wire.runtime.Random())),
        info_{name, "simulated"} {}

  const PortInfo& info() const override { return info_; }
  absl::Status Register(const SegmentRef& /*segment*/) override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int /*lanes*/) override {
    return std::make_unique<SimChannel>(wire_, info_.name, address_);
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    RDMAD_RETURN_IF_ERROR(SimChannel::CheckAddress(reader_address));
    return Accepted{address_};
  }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    std::erase_if(wire_.grants, [](const auto& entry) { return entry.second.expired(); });
    auto hold = std::make_shared<Slice>(std::move(slice));
    wire_.grants[++wire_.grants_made] = hold;
    return Grant{{.key = wire_.grants_made}, std::move(hold)};
  }

 private:
  SimWire& wire_;
  const std::string address_;
  const PortInfo info_;
};

class SimTransport final : public Transport {
 public:
  explicit SimTransport(SimWire& wire) : wire_(wire) {}

  std::string name() const override { return wire_.name; }
  absl::StatusOr<std::vector<PortInfo>> Discover() override {
    std::vector<PortInfo> ports(static_cast<size_t>(wire_.ports));
    for (size_t i = 0; i < ports.size(); ++i) ports[i].name = absl::StrCat(wire_.name, i);
    return ports;
  }
  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& name,
                                             PortFailed /*on_failure*/) override {
    return std::make_shared<SimPort>(wire_, name);
  }

 private:
  SimWire& wire_;
};

}  // namespace

std::shared_ptr<Transport> NewSimTransport(SimWire& wire) {
  return std::make_shared<SimTransport>(wire);
}

}  // namespace rdmad::test
