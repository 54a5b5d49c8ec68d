#include "transports/verbs/verbs_transport.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "transports/source_channel.h"
#include "transports/verbs/completion_watcher.h"
#include "transports/verbs/connector.h"
#include "transports/verbs/event_watcher.h"
#include "transports/verbs/kept_memory.h"
#include "transports/verbs/read_queue.h"

namespace rdmad::verbs {
namespace {

// Soft-iWARP (siw) enforces RLIMIT_MEMLOCK even with CAP_IPC_LOCK. Tries to lift the limit, and
// otherwise adds a warning.
void LiftLimitForSiw(PortInfo& info) {
  if (std::ranges::count(info.findings, Problem::kMemlockTight, &Finding::problem) > 0) return;
  const rlimit unlimited = {RLIM_INFINITY, RLIM_INFINITY};
  rlimit limit = {};
  if (setrlimit(RLIMIT_MEMLOCK, &unlimited) == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return;
  info.findings.push_back({Problem::kMemlockTight,
                           absl::StrCat("siw may lock only ", FormatBytes(limit.rlim_cur),
                                        " (RLIMIT_MEMLOCK), and CAP_IPC_LOCK does not exempt it")});
}

class VerbsPort final : public Port, public std::enable_shared_from_this<VerbsPort> {
 public:
  VerbsPort(std::shared_ptr<const Device> device, PortInfo info,
            std::shared_ptr<RegionCache> regions, std::unique_ptr<Connector> connector,
            std::unique_ptr<Poller> progress, absl::Duration stall_timeout)
      : device_(std::move(device)),
        info_(std::move(info)),
        regions_(std::move(regions)),
        stall_timeout_(stall_timeout),
        connector_(std::move(connector)),
        progress_(std::move(progress)) {}

  const PortInfo& info() const override { return info_; }
  std::map<std::string, std::string> Usage() const override { return regions_->Usage(); }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int lanes) override {
    RDMAD_ASSIGN_OR_RETURN(auto dialling, connector_->Dial(std::clamp(lanes, 1, kMaxLanes)));
    return std::make_unique<VerbsChannel>(*this, std::move(dialling));
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    return connector_->Accept(reader_address);
  }

  absl::StatusOr<Hold> Register(const Slice& slice) override { return regions_->Register(slice); }
  std::optional<Finding> FindShortage() const override { return regions_->FindShortage(); }
  Hold FindRegistered(const Slice& slice) override { return regions_->FindRegistered(slice); }
  absl::StatusOr<Grant> Expose(Slice slice) override { return regions_->Expose(slice); }

  absl::Status RegisterGpu(const SegmentRef& segment, GpuDirect method) override {
    return regions_->Register(Slice::Of(segment), method).status();
  }

 private:
  class VerbsChannel final : public SourceChannel {
   public:
    VerbsChannel(VerbsPort& port, std::unique_ptr<Dialling> dialling)
        : SourceChannel(port.shared_from_this()), port_(port), dialling_(std::move(dialling)) {}

    std::string address() const override { return dialling_->address(); }
    ChannelInfo Inspect() const override { return info_; }

    absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
      RDMAD_ASSIGN_OR_RETURN(QueuePairs pairs, dialling_->Connect(holder_address, info_));
      if (pairs.size() > 1) absl::StrAppend(&info_.detail, ", ", pairs.size(), " queue pairs");
      for (std::unique_ptr<QueuePair>& pair : pairs) {
        AddLane(ReadQueue::Create(std::move(pair), port_.regions_, port_.stall_timeout_),
                std::bind_front(&Poller::Wake, port_.progress_.get()));
      }
      return absl::OkStatus();
    }

   private:
    VerbsPort& port_;
    const std::unique_ptr<Dialling> dialling_;
    ChannelInfo info_;
  };

  const std::shared_ptr<const Device> device_;
  const PortInfo info_;
  const std::shared_ptr<RegionCache> regions_;
  const absl::Duration stall_timeout_;
  const std::unique_ptr<Connector> connector_;
  const std::unique_ptr<Poller> progress_;
};

class VerbsTransport final : public Transport {
 public:
  VerbsTransport(std::shared_ptr<Inventory> inventory, std::shared_ptr<PinLedger> ledger,
                 VerbsOptions options)
      : inventory_(std::move(inventory)),
        ledger_(std::move(ledger)),
        options_(std::move(options)) {}

  std::string name() const override { return "verbs"; }

  absl::StatusOr<std::vector<PortInfo>> Discover() override {
    const std::vector<RdmaPort> all = inventory_->List();
    if (all.empty()) {
      const absl::Status library = inventory_->library().status();
      return Diagnose(Problem::kNoRdmaDevice,
                      library.ok()
                          ? NotFound("sysfs and libibverbs list no RDMA device")
                          : NotFound("sysfs lists no RDMA device, and %s", library.message()));
    }
    std::vector<PortInfo> ports;
    for (const RdmaPort& port : all) {
      if (!port.family->is_efa || !options_.libfabric_takes_efa) ports.push_back(port.info);
    }
    return ports;
  }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& port_name,
                                             PortFailed on_failure) override {
    if (const PortMemory kept = kept_->Take(port_name); kept.domain != nullptr) {
      absl::StatusOr<std::shared_ptr<Port>> port = OpenWith(kept, port_name, on_failure);
      if (port.ok()) return port;
      if (AwaitsLink(Finding::Of(port.status()).problem)) {
        kept_->Keep(port_name, kept);
        return port;
      }
    }
    return OpenWith({}, port_name, std::move(on_failure));
  }

 private:
  absl::StatusOr<std::shared_ptr<Port>> OpenWith(PortMemory memory, const std::string& port_name,
                                                 PortFailed on_failure) {
    RDMAD_ASSIGN_OR_RETURN(RdmaPort found, inventory_->Find(port_name));
    if (!found.has_rc_queue_pairs) {
      return Diagnose(Problem::kNoRcQueuePairs,
                      Unavailable("this %s device has no RC queue pairs", found.family->name));
    }
    RDMAD_RETURN_IF_ERROR(ledger_->CheckLimit(inventory_->CountOpenable(), found.info));
    RDMAD_ASSIGN_OR_RETURN(auto device, Device::Open(*inventory_->library(), found,
                                                     SettingsFor(port_name), memory.domain));
    PortInfo info = device->info;
    if (device->is_iwarp() && found.family->is_software) LiftLimitForSiw(info);

    const auto limits = RegionLimits::Of(
        device->limits.max_mr_size, std::max(device->limits.max_mr, 0), found.family->caps_pages);
    info.chunk_bytes = limits.chunk_bytes;
    if (memory.domain == nullptr) {
      memory = {device->domain, std::make_shared<RegionCache>(RegionCache::Spec{
                                    info.name, limits, ledger_,
                                    std::bind_front(Domain::Register, device->domain)})};
    }

    RDMAD_ASSIGN_OR_RETURN(auto progress, Poller::Start("rdmad-verbs"));
    RDMAD_ASSIGN_OR_RETURN(auto connector, device->listener == nullptr
                                               ? NewDirectConnector(device)
                                               : NewCmConnector(device, *progress));
    progress->Wake(NewCompletionWatcher(device));
    progress->Wake(NewEventWatcher(
        device, [kept = kept_, port_name, memory, on_failure = std::move(on_failure)](
                    Loss loss, const absl::Status& cause) {
          if (loss == Loss::kConnections) kept->Keep(port_name, memory);
          on_failure(cause);
        }));
    return std::make_shared<VerbsPort>(std::move(device), std::move(info),
                                       std::move(memory.regions), std::move(connector),
                                       std::move(progress), options_.stall_timeout);
  }

  DeviceSettings SettingsFor(const std::string& port_name) const {
    DeviceSettings settings = {.prefer_rdma_cm = options_.prefer_rdma_cm,
                               .tuning = options_.tuning};
    for (const auto& [pattern, index] : options_.gid_indexes) {
      if (NamesPort(pattern, port_name)) settings.gid_index = index;
    }
    return settings;
  }

  const std::shared_ptr<Inventory> inventory_;
  const std::shared_ptr<PinLedger> ledger_;
  const VerbsOptions options_;
  const std::shared_ptr<KeptMemory> kept_ = std::make_shared<KeptMemory>();
};

}  // namespace
}  // namespace rdmad::verbs

namespace rdmad {

std::unique_ptr<Transport> NewVerbsTransport(std::shared_ptr<Inventory> inventory,
                                             std::shared_ptr<PinLedger> ledger,
                                             VerbsOptions options) {
  return std::make_unique<verbs::VerbsTransport>(std::move(inventory), std::move(ledger),
                                                 std::move(options));
}

}  // namespace rdmad
