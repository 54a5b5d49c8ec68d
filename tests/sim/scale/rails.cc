#include "tests/sim/scale/rails.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "tests/sim/scale/stamps.h"
#include "transports/probe.h"

namespace rdmad::test {
namespace {

// An address is an index into Rails::nics.
class RailChannel final : public Channel {
 public:
  RailChannel(Rails& rails, size_t nic) : rails_(rails), reader_(nic) {}

  std::string address() const override { return std::to_string(reader_); }
  ChannelInfo Inspect() const override { return {"simulated"}; }
  void Abort(const absl::Status& cause) override { failure_.Update(cause); }

  absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
    holder_ = std::stoul(holder_address);
    return absl::OkStatus();
  }

  void Read(RemoteSlice source, Slice target, ReadDone done) override {
    const uint64_t size = target.size_bytes;
    const bool is_probe = target.segment->id() == Segment::kUnlisted && size == kProbeBytes;
    // A worker blocks for the proof of GPUDirect.
    if (is_probe && target.segment->gpu() != nullptr) {
      return std::move(done)(Deliver(rails_, source, target, is_probe));
    }
    Task finish = [&rails = rails_, source = std::move(source), is_probe, failure = failure_,
                   target = std::move(target), done = std::move(done)]() mutable {
      Threads::Charge(absl::ToInt64Nanoseconds(rails.hardware.read_cost));
      std::move(done)(failure.ok() ? Deliver(rails, source, target, is_probe) : failure);
    };
    // Each probe holds a descriptor, and all nodes share this process's.
    if (is_probe) return rails_.timeline.Next(std::move(finish));

    const Timeline::Nanos latency = absl::ToInt64Nanoseconds(rails_.hardware.rail_latency);
    const Timeline::Nanos length = TimeFor(size, rails_.hardware.rail_speed);
    Timeline& timeline = rails_.timeline;
    Rails::Nic& from = rails_.nics[holder_];
    Rails::Nic& to = rails_.nics[reader_];
    const Timeline::Nanos leaves = std::max(Threads::Clock(timeline) + latency, from.sending_until);
    from.sending_until = leaves + length;
    from.sent_bytes += size;
    to.received_bytes += size;
    timeline.At(leaves + latency, [&timeline, &to, length, finish = std::move(finish)]() mutable {
      to.receiving_until = std::max(timeline.now(), to.receiving_until) + length;
      timeline.At(to.receiving_until, [&to, finish = std::move(finish)]() mutable {
        to.thread->Post(std::move(finish));
      });
    });
  }

 private:
  static absl::Status Deliver(Rails& rails, const RemoteSlice& source, const Slice& target,
                              bool is_probe) {
    const auto grant = rails.grants.find(source.key);
    if (grant == rails.grants.end() ||
        !grant->second.Contains(source.start_bytes, target.size_bytes)) {
      return Aborted("the read was refused");
    }
    if (is_probe) {
      std::memcpy(target.data(), grant->second.data(), target.size_bytes);
    } else {
      SetStamp(target, StampOf(grant->second.Part(source.start_bytes, target.size_bytes)));
    }
    return absl::OkStatus();
  }

  Rails& rails_;
  const size_t reader_;
  size_t holder_ = 0;
  absl::Status failure_;
};

class RailPort final : public Port {
 public:
  RailPort(Rails& rails, size_t nic, PortInfo info)
      : rails_(rails), nic_(nic), info_(std::move(info)) {}

  const PortInfo& info() const override { return info_; }

  absl::Status RegisterGpu(const SegmentRef& /*segment*/, GpuDirect /*method*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int /*lanes*/) override {
    return std::make_unique<RailChannel>(rails_, nic_);
  }

  absl::StatusOr<Accepted> Accept(const std::string& /*reader_address*/) override {
    return Accepted{std::to_string(nic_)};
  }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    const uint64_t key = ++rails_.grants_made;
    rails_.grants[key] = std::move(slice);
    return Grant{{.key = key},
                 {nullptr, [&rails = rails_, key](void*) { rails.grants.erase(key); }}};
  }

 private:
  Rails& rails_;
  const size_t nic_;
  const PortInfo info_;
};

class RailTransport final : public Transport {
 public:
  RailTransport(Rails& rails, size_t first_nic) : rails_(rails), first_nic_(first_nic) {
    for (int i = 0; i < rails.hardware.rails; ++i) {
      ports_.push_back({.name = absl::StrCat("rail", i),
                        .link_layer = "simulated",
                        .subnet = absl::StrCat(i),
                        .rdma = true,
                        .rated_gbps = rails.hardware.rail_speed * 8 / 1e9,
                        .pci_address = absl::StrCat("nic", i)});
    }
  }

  std::string name() const override { return "simulated"; }
  absl::StatusOr<std::vector<PortInfo>> Discover() override { return ports_; }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& name,
                                             PortFailed /*on_failure*/) override {
    const auto port = std::ranges::find(ports_, name, &PortInfo::name);
    return std::make_shared<RailPort>(rails_, first_nic_ + (port - ports_.begin()), *port);
  }

 private:
  Rails& rails_;
  const size_t first_nic_;
  std::vector<PortInfo> ports_;
};

}  // namespace

gpu::PciTopology DescribePcie(const Hardware& hardware) {
  gpu::PciTopology topology;
  const int switches = std::min(hardware.gpus, hardware.rails);
  const auto add = [&](const char* kind, int number, int count) {
    std::string address = absl::StrCat(kind, number);
    topology.devices[address] = {.socket = 0, .bridges = {absl::StrCat(number * switches / count)}};
    return address;
  };
  for (int i = 0; i < hardware.gpus; ++i) topology.gpus.push_back(add("gpu", i, hardware.gpus));
  for (int i = 0; i < hardware.rails; ++i) add("nic", i, hardware.rails);
  return topology;
}

std::shared_ptr<Transport> Rails::AddNode(Machine& machine) {
  const size_t first = nics.size();
  for (int rail = 0; rail < hardware.rails; ++rail) nics.push_back({&machine.port(rail)});
  return std::make_shared<RailTransport>(*this, first);
}

}  // namespace rdmad::test
