#include "transports/libfabric/port.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/mutex.h"
#include "transports/libfabric/progress.h"
#include "transports/libfabric/read_queue.h"
#include "transports/libfabric/registration.h"
#include "transports/source_channel.h"

namespace rdmad::libfabric {
namespace {

// The kernel answers with a counter's last value for 10 ms.
constexpr absl::Duration kCounterLifespan = absl::Milliseconds(15);

// Drives the holder's endpoint. It posts nothing, so its errors are about single readers, such as
// one that went away. Those must not cost the others their rails (ALONE).
class Server final : public Poller::Source {
 public:
  explicit Server(std::shared_ptr<Endpoint> endpoint) : endpoint_(std::move(endpoint)) {}

  int fd() const override { return -1; }

  Poller::Next Step() override {
    std::array<fi_cq_entry, 8> unused = {};
    absl::Status error = endpoint_->Poll(unused).status();
    error.Update(endpoint_->DrainEvents());
    const MutexLock lock(mutex_);
    if (!error.ok()) last_error_ = std::string(error.message());
    return Poller::Next::kTick;
  }

  std::string last_error() const {
    const MutexLock lock(mutex_);
    return last_error_;
  }

 private:
  const std::shared_ptr<Endpoint> endpoint_;
  mutable Mutex mutex_;
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
};

class FabricPort final : public Port, public std::enable_shared_from_this<FabricPort> {
 public:
  FabricPort(std::shared_ptr<const Domain> domain, std::shared_ptr<Endpoint> serving, PortSpec spec,
             std::shared_ptr<PinLedger> ledger)
      : domain_(std::move(domain)),
        serving_(std::move(serving)),
        spec_(std::move(spec)),
        regions_(NewRegionCache(std::move(ledger))) {
    progress_.Wake(server_);
  }

  const PortInfo& info() const override { return spec_.info; }
  std::map<std::string, std::string> Usage() const override {
    std::map<std::string, std::string> usage = regions_->Usage();
    if (std::string error = server_->last_error(); !error.empty())
      usage["last_serving_error"] = error;
    return usage;
  }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int /*lanes*/) override {
    RDMAD_ASSIGN_OR_RETURN(auto endpoint, Endpoint::Open(domain_));
    return std::make_unique<FabricChannel>(*this, std::move(endpoint));
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    RDMAD_ASSIGN_OR_RETURN(const Endpoint::Peer reader, serving_->AddPeer(reader_address));
    progress_.ExpectTraffic();
    const auto forget = [reader, serving = serving_](void*) { serving->RemovePeer(reader); };
    return Accepted{serving_->name(), {serving_.get(), forget}};
  }

  absl::StatusOr<Hold> Register(const Slice& slice) override { return regions_->Register(slice); }
  Hold FindRegistered(const Slice& slice) override { return regions_->FindRegistered(slice); }

  absl::Status RegisterGpu(const SegmentRef& segment, GpuDirect method) override {
    return regions_->Register(Slice::Of(segment), method).status();
  }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    progress_.ExpectTraffic();
    return regions_->Expose(slice);
  }

 private:
  class FabricChannel final : public SourceChannel {
   public:
    FabricChannel(FabricPort& port, std::unique_ptr<Endpoint> endpoint)
        : SourceChannel(port.shared_from_this()),
          port_(port),
          address_(endpoint->name()),
          endpoint_(std::move(endpoint)) {}

    std::string address() const override { return address_; }

    absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
      RDMAD_ASSIGN_OR_RETURN(const Endpoint::Peer holder, endpoint_->AddPeer(holder_address));
      emulated_ = endpoint_->EmulatesReads();
      native_bytes_before_ = CountNativeBytes();
      AddLane(std::make_shared<ReadQueue>(std::move(endpoint_), holder.address, port_.regions_,
                                          port_.spec_.stall_timeout),
              std::bind_front(&Progress::Wake, &port_.progress_));
      return absl::OkStatus();
    }

    // The provider speaks only for this end, and emulates silently if the other lacks reads. The
    // device's counter shows what happened.
    ChannelInfo Inspect() const override {
      const auto emulated = [](const char* evidence) {
        return ChannelInfo{"emulated reads", {{Problem::kReadsEmulated, evidence}}};
      };
      if (emulated_.value_or(false)) return emulated("the provider says that it emulates reads");
      if (!native_bytes_before_)
        return {emulated_ ? "native reads, by the provider's word" : "RMA reads"};
      absl::SleepFor(kCounterLifespan);
      if (CountNativeBytes() > native_bytes_before_) return {"native reads"};
      return emulated("a test transfer did not move the device's rdma_read_bytes counter");
    }

   private:
    std::optional<uint64_t> CountNativeBytes() const {
      return port_.spec_.count_native_bytes ? port_.spec_.count_native_bytes() : std::nullopt;
    }

    FabricPort& port_;
    const std::string address_;
    std::unique_ptr<Endpoint> endpoint_;  // Until it is connected.
    std::optional<bool> emulated_;
    std::optional<uint64_t> native_bytes_before_;
  };

  std::shared_ptr<RegionCache> NewRegionCache(std::shared_ptr<PinLedger> ledger) const {
    // EFA also keeps a pointer to the region while it serves an emulated read.
    const bool keeps_regions = domain_->is_efa();
    return std::make_shared<RegionCache>(
        RegionCache::Spec{.port = spec_.info.name,
                          .limits = spec_.limits,
                          .ledger = std::move(ledger),
                          .make = std::bind_front(RegisterRange, serving_),
                          .least_idle = keeps_regions ? kLingerTime : absl::ZeroDuration(),
                          .on_orphaned = [linger = progress_.Lingerer(),
                                          keeps_regions](const RegionCache::Remains& left) {
                            linger(keeps_regions ? left.region : left.mapping);
                          }});
  }

  const std::shared_ptr<const Domain> domain_;
  const std::shared_ptr<Endpoint> serving_;
  const PortSpec spec_;
  const std::shared_ptr<Server> server_ = std::make_shared<Server>(serving_);
  Progress progress_;
  const std::shared_ptr<RegionCache> regions_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Port>> OpenPort(const std::shared_ptr<const Domain>& domain,
                                               PortSpec spec, std::shared_ptr<PinLedger> ledger) {
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Endpoint> serving, Endpoint::Open(domain));
  spec.info.chunk_bytes = spec.limits.chunk_bytes;
  return std::make_shared<FabricPort>(domain, std::move(serving), std::move(spec),
                                      std::move(ledger));
}

}  // namespace rdmad::libfabric
