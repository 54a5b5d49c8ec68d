#include "transports/libfabric/port.h"

#include <utility>

#include "absl/time/clock.h"
#include "transports/libfabric/progress.h"
#include "transports/libfabric/read_queue.h"
#include "transports/libfabric/registration.h"
#include "transports/libfabric/server.h"
#include "transports/source_channel.h"

namespace rdmad::libfabric {
namespace {

// The kernel caches a counter's value for 10 ms, which its ticks can round up to 20.
constexpr absl::Duration kCounterLifespan = absl::Milliseconds(30);

// Each incoming packet may need two in reply.
constexpr Endpoint::Depths kServingDepths = {.send = 256, .receive = 64};

// EFA in 1.17 emulates a reader's first greeting, and crashes if it has no free packet for the
// answer. A reader that goes silent at that moment holds two packets until the device gives up.
constexpr Endpoint::Depths kServingDepthsOf117 = {.send = 4096, .receive = 64};

class FabricPort final : public Port, public std::enable_shared_from_this<FabricPort> {
 public:
  explicit FabricPort(PortSpec spec) : spec_(std::move(spec)) {}

  absl::Status Open(const std::shared_ptr<const Domain>& domain,
                    std::shared_ptr<PinLedger> ledger) {
    RDMAD_ASSIGN_OR_RETURN(auto reading, Endpoint::Open(domain, Reader::kDepths));
    if (domain->is_efa() && !reading->reads_natively()) return EmulationRefused();
    RDMAD_ASSIGN_OR_RETURN(
        const std::shared_ptr<Endpoint> serving,
        Endpoint::Open(domain, domain->is_efa_1_17() ? kServingDepthsOf117 : kServingDepths));
    regions_ = NewRegionCache(serving, std::move(ledger));
    RDMAD_ASSIGN_OR_RETURN(const SegmentRef page, Segment::Create(Segment::kUnlisted, kPageBytes));
    RDMAD_ASSIGN_OR_RETURN(greeting_, regions_->Expose({page, 0, 1}));
    server_ = std::make_shared<Server>(serving, greeting_.remote.Locate(0));
    reader_ =
        std::make_shared<Reader>(std::move(reading), regions_, Slice{page, 1, 1}, spec_.on_failure);
    progress_.Start({server_, reader_});
    return absl::OkStatus();
  }

  const PortInfo& info() const override { return spec_.info; }
  std::map<std::string, std::string> Usage() const override {
    std::map<std::string, std::string> usage = regions_->Usage();
    server_->Describe(usage);
    reader_->Describe(usage);
    return usage;
  }
  absl::Duration TimeUnattended() const override { return progress_.TimeUnattended(); }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int /*lanes*/) override {
    return std::make_unique<FabricChannel>(*this);
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    progress_.ExpectTraffic();
    return server_->Accept(reader_address);
  }

  absl::StatusOr<Hold> Register(const Slice& slice) override { return regions_->Register(slice); }
  std::optional<Finding> FindShortage() const override { return regions_->FindShortage(); }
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
    explicit FabricChannel(FabricPort& port)
        : SourceChannel(port.shared_from_this()), port_(port), dialled_(port.reader_->Dial()) {}

    std::string address() const override { return port_.reader_->Address(); }

    absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
      RDMAD_ASSIGN_OR_RETURN(HolderAddress holder, port_.reader_->Prepare(holder_address));
      native_bytes_before_ = CountNativeBytes();
      AddLane(std::make_shared<ReadQueue>(port_.reader_, std::move(holder), std::move(dialled_),
                                          port_.spec_.stall_timeout),
              std::bind_front(&Progress::Wake, &port_.progress_));
      return absl::OkStatus();
    }

    // The counter covers the whole device, so it can disprove native reads but not prove them.
    ChannelInfo Inspect() const override {
      if (!port_.spec_.count_native_bytes) return {"RMA reads"};
      if (!native_bytes_before_) return {"native reads, by the provider's word"};
      if (CountNativeBytes() > native_bytes_before_) return {"native reads"};
      absl::SleepFor(kCounterLifespan);
      if (CountNativeBytes() > native_bytes_before_) return {"native reads"};
      return {"reads that may be emulated",
              {{Problem::kReadsUncounted,
                "a test transfer did not move the device's rdma_read_bytes counter"}}};
    }

   private:
    std::optional<uint64_t> CountNativeBytes() const {
      return port_.spec_.count_native_bytes ? port_.spec_.count_native_bytes() : std::nullopt;
    }

    FabricPort& port_;
    std::shared_ptr<void> dialled_;  // Reader::Dial's token, held until Connect.
    std::optional<uint64_t> native_bytes_before_;
  };

  std::shared_ptr<RegionCache> NewRegionCache(const std::shared_ptr<Endpoint>& serving,
                                              std::shared_ptr<PinLedger> ledger) const {
    RegionCache::Spec spec = {.port = spec_.info.name,
                              .limits = spec_.limits,
                              .ledger = std::move(ledger),
                              .make = std::bind_front(RegisterRange, serving)};
    if (!serving->reads_natively()) spec.on_orphaned = progress_.Lingerer();
    return std::make_shared<RegionCache>(std::move(spec));
  }

  const PortSpec spec_;
  std::shared_ptr<RegionCache> regions_;
  Grant greeting_;
  std::shared_ptr<Server> server_;
  std::shared_ptr<Reader> reader_;
  Progress progress_;  // Last, so that it stops first.
};

}  // namespace

absl::Status EmulationRefused() {
  return Diagnose(Problem::kReadsEmulated, Unavailable("the provider would emulate reads"));
}

absl::StatusOr<std::shared_ptr<Port>> OpenPort(const std::shared_ptr<const Domain>& domain,
                                               PortSpec spec, std::shared_ptr<PinLedger> ledger) {
  spec.info.chunk_bytes = spec.limits.chunk_bytes;
  auto port = std::make_shared<FabricPort>(std::move(spec));
  RDMAD_RETURN_IF_ERROR(port->Open(domain, std::move(ledger)));
  return port;
}

}  // namespace rdmad::libfabric
