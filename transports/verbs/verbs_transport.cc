#include "transports/verbs/verbs_transport.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "transports/verbs/device.h"
#include "transports/verbs/queue_pair.h"
#include "transports/verbs/read_queue.h"

namespace rdmad {
namespace {

constexpr int kQueueDepth = 128;

class VerbsChannel final : public Channel {
 public:
  VerbsChannel(std::shared_ptr<Poller> progress, std::shared_ptr<verbs::ReadQueue> queue)
      : progress_(std::move(progress)),
        queue_(std::move(queue)),
        address_(queue_->pair().address()) {}
  ~VerbsChannel() override { Abort(Aborted("the channel was closed")); }

  std::string address() const override { return address_; }

  absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
    return queue_->pair().Connect(holder_address);
  }

  std::string Describe() const override { return absl::StrCat("MTU ", queue_->pair().mtu_bytes()); }

  void Read(RemoteSlice source, Slice target, ReadDone done) override {
    queue_->Submit({source, std::move(target), std::move(done)});
    progress_->Wake(queue_);
  }

  void Abort(const absl::Status& cause) override {
    queue_->Abort(cause);
    progress_->Wake(queue_);
  }

 private:
  const std::shared_ptr<Poller> progress_;  // Shares ownership of the whole port.
  const std::shared_ptr<verbs::ReadQueue> queue_;
  const std::string address_;
};

class VerbsPort final : public Port, public std::enable_shared_from_this<VerbsPort> {
 public:
  VerbsPort(VerbsOptions options, std::shared_ptr<const verbs::Device> device,
            std::unique_ptr<Poller> progress)
      : options_(options),
        device_(std::move(device)),
        info_(device_->Describe()),
        progress_(std::move(progress)) {}

  const PortInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Channel>> Dial() override {
    RDMAD_ASSIGN_OR_RETURN(auto pair, verbs::QueuePair::Create(device_, kQueueDepth));
    return std::make_unique<VerbsChannel>(
        std::shared_ptr<Poller>(shared_from_this(), progress_.get()),
        std::make_shared<verbs::ReadQueue>(std::move(pair), lifetime_.get(),
                                           options_.stall_timeout));
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    RDMAD_ASSIGN_OR_RETURN(auto pair, verbs::QueuePair::Create(device_, /*depth=*/1));
    RDMAD_RETURN_IF_ERROR(pair->Connect(reader_address));
    return Accepted{pair->address(), std::move(pair)};
  }

  absl::Status Register(const SegmentRef& segment) override { return RegionOf(*segment).status(); }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    RDMAD_ASSIGN_OR_RETURN(const auto region, RegionOf(*slice.segment));
    return Grant{.remote = {reinterpret_cast<uintptr_t>(slice.data()), region->region->rkey},
                 .hold = std::move(slice.segment)};
  }

 private:
  absl::StatusOr<std::shared_ptr<verbs::MemoryRegion>> RegionOf(Segment& segment) {
    const auto make = [&]() -> absl::StatusOr<Segment::Registration> {
      return verbs::MemoryRegion::Register(device_, segment);
    };
    RDMAD_ASSIGN_OR_RETURN(const auto registration, segment.Register(lifetime_, make));
    return std::static_pointer_cast<verbs::MemoryRegion>(registration);
  }

  const VerbsOptions options_;
  const std::shared_ptr<const verbs::Device> device_;
  const PortInfo info_;
  const std::shared_ptr<const char> lifetime_ = std::make_shared<char>();  // Keys registrations.
  const std::unique_ptr<Poller> progress_;
};

class VerbsTransport final : public Transport {
 public:
  explicit VerbsTransport(VerbsOptions options) : options_(options) {}

  std::string name() const override { return "verbs"; }

  absl::StatusOr<std::vector<std::string>> Discover() override {
    RDMAD_RETURN_IF_ERROR(library_.status());
    return verbs::ListPorts(**library_);
  }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& port_name,
                                             PortFailed on_failure) override {
    RDMAD_RETURN_IF_ERROR(library_.status());
    RDMAD_ASSIGN_OR_RETURN(auto device, verbs::Device::Open(*library_, port_name));
    RDMAD_ASSIGN_OR_RETURN(auto progress, Poller::Start("rdmad-verbs"));
    progress->Wake(verbs::NewEventWatcher(device, std::move(on_failure)));
    return std::make_shared<VerbsPort>(options_, std::move(device), std::move(progress));
  }

 private:
  const VerbsOptions options_;
  const absl::StatusOr<std::shared_ptr<const verbs::Library>> library_ = verbs::Library::Load();
};

}  // namespace

std::unique_ptr<Transport> NewVerbsTransport(const VerbsOptions& options) {
  return std::make_unique<VerbsTransport>(options);
}

}  // namespace rdmad
