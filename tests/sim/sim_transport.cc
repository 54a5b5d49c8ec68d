#include "tests/sim/sim_transport.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad::test {
namespace {

// Anything smaller is taken for a probe.
constexpr uint64_t kSmallestFlippedBytes = 33 * kKiB;

constexpr absl::Duration kSlowReadStep = absl::Milliseconds(250);

// Where a channel goes, and how it has fared. Its reads outlive it.
struct Path {
  SimWire& wire;
  std::string port;
  std::string reader;
  std::string holder;
  bool loopback = false;
  absl::Status failure;

  bool IsCut() const {
    return !loopback && (wire.cut || wire.cut_ports.contains(port) ||
                         (wire.network != nullptr && wire.network->AreParted(holder, reader)));
  }

  absl::Duration Slowness() const {
    const auto of = [](const auto& nodes, const std::string& node) {
      return nodes.contains(node) ? nodes.at(node) : absl::ZeroDuration();
    };
    return loopback ? absl::ZeroDuration()
                    : std::max(of(wire.slow_senders, holder), of(wire.slow_receivers, reader));
  }
};

struct SimRead {
  std::shared_ptr<Path> path;
  RemoteSlice source;
  Slice target;
  ReadDone done;
  absl::Time started;
  int64_t slowness_thousandths = 0;
};

absl::Status Copy(const Path& path, const RemoteSlice& source, const Slice& target) {
  SimWire& wire = path.wire;
  const auto found = wire.grants.find(source.key);
  const std::shared_ptr<const Slice> slice =
      found == wire.grants.end() ? nullptr : found->second.lock();
  if (slice == nullptr || !slice->Contains(source.start_bytes, target.size_bytes))
    return Aborted("the read was refused");
  for (const Slice* side : {slice.get(), &target}) {
    if (side->segment->gpu() == nullptr) continue;
    if (!wire.reaches_gpus) throw std::runtime_error("ALONE: a wire was given a GPU's memory");
    if (!path.loopback)
      (side == &target ? wire.bytes_to_gpus : wire.bytes_from_gpus) += target.size_bytes;
  }
  std::byte* const start = slice->data() + source.start_bytes;
  const bool is_weights = target.size_bytes >= kSmallestFlippedBytes;
  if (is_weights && wire.damaged_memory.contains(path.holder)) std::memset(start, 0xAB, 8);
  std::memcpy(target.data(), start, target.size_bytes);
  wire.bytes_read += target.size_bytes;
  wire.bytes_by_port[path.port] += target.size_bytes;
  const bool flips = wire.reads_to_flip > 0 && is_weights;
  if (flips) {
    --wire.reads_to_flip;
    ++wire.flipped;
  }
  if (flips || (!path.loopback && wire.corrupting_nodes.contains(path.holder))) {
    target.data()[wire.runtime.Random() % target.size_bytes] ^= std::byte{1};
  }
  return absl::OkStatus();
}

void Advance(SimRead read) {
  Path& path = *read.path;
  SimRuntime& runtime = path.wire.runtime;
  if (path.IsCut()) path.failure.Update(Unavailable("the wire is cut"));
  const absl::Duration age = runtime.Now() - read.started;
  if (path.failure.ok() && age < path.Slowness() * read.slowness_thousandths / 1000) {
    if (age >= kDefaultStallTimeout) path.failure = DeadlineExceeded("the read stalled");
    runtime.Later(kSlowReadStep, [read = std::move(read)]() mutable { Advance(std::move(read)); });
    return;
  }
  if (path.failure.ok()) path.failure = Copy(path, read.source, read.target);

  if (!path.failure.ok() && path.wire.scribbles && read.target.size_bytes > 0) {
    *read.target.data() ^= std::byte{0xFF};
  }
  path.wire.reads->erase(path.wire.reads->find(read.target.data()));
  std::move(read.done)(path.failure);
}

// The node's name, from a port's address.
absl::StatusOr<std::string> ParseAddress(const std::string& address) {
  const std::vector<std::string> words = absl::StrSplit(address, ' ');
  if (words.size() != 3 || words[0] != "sim") return InvalidArgument("not a simulated address");
  return words[1];
}

bool HasRoomFor(const SimWire& wire, const Slice& slice) {
  return slice.segment->id() == Segment::kUnlisted || slice.segment->gpu() != nullptr ||
         slice.offset_bytes + slice.size_bytes <= wire.registrable_bytes;
}

class SimChannel final : public Channel {
 public:
  SimChannel(Path path, std::string port_address)
      : path_(std::make_shared<Path>(std::move(path))), address_(std::move(port_address)) {}
  ~SimChannel() override { path_->failure.Update(Aborted("the channel was closed")); }

  std::string address() const override { return address_; }
  ChannelInfo Inspect() const override { return {"simulated"}; }
  void Abort(const absl::Status& cause) override { path_->failure.Update(cause); }

  absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
    path_->loopback = holder_address == address_;
    RDMAD_ASSIGN_OR_RETURN(path_->holder, ParseAddress(holder_address));
    return absl::OkStatus();
  }

  void Read(RemoteSlice source, Slice target, ReadDone done) override {
    SimWire& wire = path_->wire;
    RDMAD_CHECK(HasRoomFor(wire, target));
    if (target.segment->gpu() != nullptr && path_->loopback) {
      return std::move(done)(Copy(*path_, source, target));  // A worker blocks for this proof.
    }
    const auto next = std::next(wire.reads->emplace(target.data(), target.size_bytes));
    const auto touches = [](const auto& first, const auto& second) {
      return std::less<const std::byte*>()(second->first, first->first + first->second);
    };
    const auto self = std::prev(next);
    if ((next != wire.reads->end() && touches(self, next)) ||
        (self != wire.reads->begin() && touches(std::prev(self), self))) {
      ++wire.overlapping_reads;
    }
    SimRead read = {
        path_,           std::move(source),  std::move(target),
        std::move(done), wire.runtime.Now(), static_cast<int64_t>(wire.runtime.Random() % 1000)};
    wire.runtime.Later(wire.longest_read,
                       [read = std::move(read)]() mutable { Advance(std::move(read)); });
  }

 private:
  const std::shared_ptr<Path> path_;
  const std::string address_;
};

class SimPort final : public Port {
 public:
  SimPort(SimWire& wire, std::string node, const std::string& name)
      : wire_(wire),
        node_(std::move(node)),
        address_(absl::StrCat("sim ", node_, " ", wire.runtime.Random())),
        info_{.name = name,
              .link_layer = "simulated",
              .rdma = wire.reaches_gpus,
              .chunk_bytes = 2 * kMiB,
              .fills_cache = wire.fills_cache} {}

  const PortInfo& info() const override { return info_; }

  absl::StatusOr<Hold> Register(const Slice& slice) override {
    if (wire_.registrations_to_throw > 0 && slice.segment->id() != Segment::kUnlisted) {
      --wire_.registrations_to_throw;
      throw std::bad_alloc();
    }
    if (!HasRoomFor(wire_, slice)) return ResourceExhausted("the NIC is full");
    return slice.segment->Register<char>(lifetime_, [] { return std::make_shared<char>(); });
  }

  Hold FindRegistered(const Slice& slice) override {
    return HasRoomFor(wire_, slice) ? slice.segment->FindRegistration<char>(lifetime_.get())
                                    : nullptr;
  }

  absl::Status RegisterGpu(const SegmentRef& segment, GpuDirect method) override {
    return wire_.reaches_gpus ? absl::OkStatus() : Port::RegisterGpu(segment, method);
  }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int /*lanes*/) override {
    return std::make_unique<SimChannel>(Path{wire_, info_.name, node_}, address_);
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    RDMAD_RETURN_IF_ERROR(ParseAddress(reader_address).status());
    return Accepted{address_};
  }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    RDMAD_RETURN_IF_ERROR(Register(slice).status());
    std::erase_if(wire_.grants, [](const auto& entry) { return entry.second.expired(); });
    auto hold = std::make_shared<Slice>(std::move(slice));
    wire_.grants[++wire_.grants_made] = hold;
    return Grant{{.key = wire_.grants_made}, std::move(hold)};
  }

 private:
  SimWire& wire_;
  const std::string node_;
  const std::string address_;
  const PortInfo info_;
  const std::shared_ptr<char> lifetime_ = std::make_shared<char>();
};

class SimTransport final : public Transport {
 public:
  SimTransport(SimWire& wire, std::string node) : wire_(wire), node_(std::move(node)) {}

  std::string name() const override { return wire_.name; }
  absl::StatusOr<std::vector<PortInfo>> Discover() override {
    std::vector<PortInfo> ports(static_cast<size_t>(wire_.ports));
    for (size_t i = 0; i < ports.size(); ++i) ports[i].name = absl::StrCat(wire_.name, i);
    return ports;
  }
  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& name,
                                             PortFailed /*on_failure*/) override {
    return std::make_shared<SimPort>(wire_, node_, name);
  }

 private:
  SimWire& wire_;
  const std::string node_;
};

}  // namespace

void SimWire::Heal() {
  cut = false;
  cut_ports.clear();
  reads_to_flip = 0;
  corrupting_nodes.clear();
  damaged_memory.clear();
  slow_senders.clear();
  slow_receivers.clear();
}

std::shared_ptr<Transport> NewSimTransport(SimWire& wire, std::string node) {
  return std::make_shared<SimTransport>(wire, std::move(node));
}

}  // namespace rdmad::test
