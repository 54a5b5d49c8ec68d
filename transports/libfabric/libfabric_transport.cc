#include "transports/libfabric/libfabric_transport.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <mutex>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/environment.h"
#include "common/status.h"
#include "common/text.h"
#include "transports/discovery/inventory.h"
#include "transports/libfabric/environment.h"
#include "transports/libfabric/port.h"
#include "transports/probe.h"

namespace rdmad::libfabric {
namespace {

constexpr std::chrono::milliseconds kTrialReadTime(250);
constexpr size_t kLastWordsBytes = 400;

// Runs every operation on which a provider might abort. The parent tests later whether they work.
absl::Status Exercise(Port& port) {
  RDMAD_ASSIGN_OR_RETURN(const Slice pattern, NewProbePattern(kProbeBytes));
  RDMAD_ASSIGN_OR_RETURN(const Grant grant, port.Expose(pattern));
  RDMAD_ASSIGN_OR_RETURN(const std::unique_ptr<Channel> channel, port.Dial(1));
  RDMAD_ASSIGN_OR_RETURN(const Accepted accepted, port.Accept(channel->address()));
  RDMAD_RETURN_IF_ERROR(channel->Connect(accepted.address, port.LoopbackHost()));
  std::promise<void> finished;
  const std::future<void> wait = finished.get_future();
  Probe(port, *channel, grant.remote,
        [finished = std::move(finished)](const absl::Status&) mutable { finished.set_value(); });
  // Exit without cleaning up, because closing an endpoint can wait for a read that never ends.
  if (wait.wait_for(kTrialReadTime) != std::future_status::ready) _exit(0);
  return absl::OkStatus();
}

class LibfabricTransport final : public Transport {
 public:
  LibfabricTransport(std::shared_ptr<Inventory> inventory, std::shared_ptr<PinLedger> ledger,
                     LibfabricOptions options)
      : inventory_(std::move(inventory)), ledger_(std::move(ledger)), options_(std::move(options)) {
    const auto is_efa_device = [](const SysfsDevice& device) { return Classify(device).is_efa; };
    if (is_efa() && std::ranges::none_of(ListSysfsDevices(), is_efa_device)) return;
    environment_ = VetEnvironment(options_.provider);
    if (!options_.uses_gpus) KeepLibfabricOffGpus();
    const DeviceRdmaDefault device_rdma;
    trial_.emplace([&] { RunTrial(device_rdma); });
  }

  std::string name() const override { return "libfabric"; }

  absl::StatusOr<std::vector<PortInfo>> Discover() override {
    if (!is_efa()) RDMAD_RETURN_IF_ERROR(CheckTrial());
    return ListPorts();
  }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& port_name,
                                             PortFailed on_failure) override {
    RDMAD_RETURN_IF_ERROR(inventory_->filter().Check(port_name));
    RDMAD_RETURN_IF_ERROR(CheckTrial());
    // Refuse early, because starting the provider would take GPU memory for nothing.
    if (is_efa() && GetVariable(kDeviceRdmaVariable) == "0") return EmulationRefused();
    return OpenUntried(port_name, std::move(on_failure));
  }

 private:
  struct Provider {
    std::shared_ptr<const Library> library;
    std::vector<Info> domains;
  };

  bool is_efa() const { return options_.provider == kEfa; }

  // Runs in the child process.
  void RunTrial(const DeviceRdmaDefault& device_rdma) {
    KeepLibfabricOffGpus();
    // NOLINTNEXTLINE(concurrency-mt-unsafe): releases before 1.20 heed nothing else.
    setenv("CUDA_VISIBLE_DEVICES", "", /*replace=*/1);
    if (is_efa() && device_rdma.is_in_force()) {
      // The provider aborts as it opens a device that lacks RDMA read.
      ChildTrial with_it([this] { OpenFirstPort(); });
      if (!with_it.Wait(absl::InfiniteDuration()).ending.ok()) device_rdma.TakeBack();
    }
    if (const std::shared_ptr<Port> port = OpenFirstPort()) Exercise(*port).IgnoreError();
  }

  std::shared_ptr<Port> OpenFirstPort() {
    for (const PortInfo& info : ListPorts().value_or(std::vector<PortInfo>())) {
      if (!inventory_->filter().Check(info.name).ok()) continue;
      if (const auto port = OpenUntried(info.name, nullptr); port.ok()) return *port;
    }
    return nullptr;
  }

  absl::Status CheckTrial() {
    if (!trial_) {
      return Diagnose(Problem::kSysfsMissing,
                      Unavailable("sysfs did not list it when the daemon started; if it does now, "
                                  "restart the daemon"));
    }
    const auto [ending, errors] = trial_->Wait();
    if (ending.ok()) return ending;
    if (absl::IsDeadlineExceeded(ending)) {
      return Diagnose(
          Problem::kLibfabricSlow,
          Unavailable("libfabric is being tried in a child process, and %s", ending.message()));
    }
    const absl::string_view said = absl::StripAsciiWhitespace(errors);
    return Diagnose(
        Problem::kLibfabricAborted,
        Unavailable("libfabric was tried in a child process, and %s, saying: %s", ending.message(),
                    said.substr(said.size() - std::min(said.size(), kLastWordsBytes))));
  }

  const absl::StatusOr<Provider>& Load() {
    std::call_once(loaded_, [this] {
      provider_ = [&]() -> absl::StatusOr<Provider> {
        RDMAD_ASSIGN_OR_RETURN(auto library, Library::Load());
        // A provider that was built without CUDA, or finds no GPU, refuses the first request.
        const bool for_gpus = options_.uses_gpus && !IsSoftwareProvider(options_.provider);
        auto domains = library->ListDomains(options_.provider, for_gpus);
        if (!domains.ok() && for_gpus) domains = library->ListDomains(options_.provider, false);
        RDMAD_RETURN_IF_ERROR(domains.status());
        return Provider{std::move(library), *std::move(domains)};
      }();
    });
    return provider_;
  }

  std::string NameOf(const Info& domain) const {
    return absl::StrCat(options_.provider, "/", domain->domain_attr->name);
  }

  absl::StatusOr<std::vector<PortInfo>> ListPorts() {
    std::vector<PortInfo> ports;
    if (!is_efa()) {
      RDMAD_ASSIGN_OR_RETURN(const Provider provider, Load());
      for (const Info& domain : provider.domains) ports.push_back({.name = NameOf(domain)});
      return ports;
    }
    for (RdmaPort& port : inventory_->List()) {
      if (!port.family->is_efa) continue;
      port.info.findings.push_back({Problem::kEfa, "it is an AWS EFA device"});
      ports.push_back(std::move(port.info));
    }
    if (!ports.empty() || options_.verbs_explains_absence) return ports;
    return Diagnose(Problem::kNoRdmaDevice, NotFound("there is no EFA device"));
  }

  // Fills in `spec`, and returns the name of the port's libfabric domain.
  absl::StatusOr<std::string> DescribeEfaPort(PortSpec& spec) {
    RDMAD_ASSIGN_OR_RETURN(const RdmaPort found, inventory_->Find(spec.info.name));
    PortInfo& info = spec.info = found.info;
    info.link_layer = "EFA";
    info.silence = Problem::kEfaUnreachable;
    info.may_fail_self_test = true;  // Some set-ups drop EFA traffic within a node.
    info.findings.push_back({Problem::kEfa, "it is an AWS EFA device"});
    info.findings.insert(info.findings.end(), environment_.begin(), environment_.end());
    RDMAD_RETURN_IF_ERROR(ledger_->CheckLimit(inventory_->CountOpenable(), info));
    RDMAD_ASSIGN_OR_RETURN(spec.limits, inventory_->FindRegionLimits(found));
    spec.count_native_bytes = [device = found.device, port = found.number] {
      uint64_t bytes = 0;
      const std::string text = ReadPortAttribute(device, port, "hw_counters/rdma_read_bytes");
      return absl::SimpleAtoi(text, &bytes) ? std::optional(bytes) : std::nullopt;
    };
    return absl::StrCat(kEfa, "/", found.device, "-rdm");
  }

  // Before 1.20, EFA opens the first device whose name is a prefix of the domain's: efa_1 for
  // efa_10.
  static absl::Status CheckNotMistaken(const Provider& provider, const fi_info& wanted) {
    if (provider.library->version() >= FI_VERSION(1, 20)) return absl::OkStatus();
    for (const Info& domain : provider.domains) {
      if (domain.get() == &wanted) break;
      const absl::string_view device = absl::StripSuffix(domain->domain_attr->name, "-rdm");
      if (!absl::StartsWith(wanted.domain_attr->name, device)) continue;
      return Diagnose(Problem::kLibfabricProviderMissing,
                      Unavailable("%s would open %s in its place; 1.20 tells such names apart",
                                  provider.library->DescribeRelease(), device));
    }
    return absl::OkStatus();
  }

  void DescribeOtherPort(const fi_info& domain, PortInfo& info) const {
    info.link_layer = absl::StrCat("libfabric ", domain.fabric_attr->prov_name);
    info.subnet = domain.fabric_attr->name;
    info.rdma = !IsSoftwareProvider(options_.provider);
    if (info.rdma) return;
    info.findings.push_back({Problem::kSoftwareDevice,
                             absl::StrCat("provider ", Quote(options_.provider), " is software")});
  }

  absl::StatusOr<std::shared_ptr<Port>> OpenUntried(const std::string& port_name,
                                                    PortFailed on_failure) {
    PortSpec spec = {.info = {.name = port_name},
                     .stall_timeout = options_.stall_timeout,
                     .on_failure = std::move(on_failure)};
    RDMAD_ASSIGN_OR_RETURN(const std::string wanted, is_efa() ? DescribeEfaPort(spec) : port_name);
    RDMAD_ASSIGN_OR_RETURN(const Provider provider, Load());
    const auto info = std::ranges::find(provider.domains, wanted,
                                        std::bind_front(&LibfabricTransport::NameOf, this));
    if (info == provider.domains.end()) {
      return Diagnose(Problem::kLibfabricProviderMissing,
                      Unavailable("libfabric does not list %s; check FI_EFA_IFACE", wanted));
    }
    if (is_efa()) RDMAD_RETURN_IF_ERROR(CheckNotMistaken(provider, **info));
    if (!is_efa()) DescribeOtherPort(**info, spec.info);
    RDMAD_ASSIGN_OR_RETURN(const auto domain, Domain::Open(provider.library, *info));
    spec.info.detail =
        absl::StrFormat("%s, provider %s, addressed by %s", provider.library->DescribeRelease(),
                        (*info)->fabric_attr->prov_name,
                        domain->Needs(FI_MR_VIRT_ADDR) ? "virtual address" : "offset");
    return OpenPort(domain, std::move(spec), ledger_);
  }

  const std::shared_ptr<Inventory> inventory_;
  const std::shared_ptr<PinLedger> ledger_;
  const LibfabricOptions options_;
  std::vector<Finding> environment_;
  std::once_flag loaded_;
  absl::StatusOr<Provider> provider_;
  std::optional<ChildTrial> trial_;
};

}  // namespace
}  // namespace rdmad::libfabric

namespace rdmad {

bool IsSoftwareProvider(const std::string& provider) {
  constexpr auto kSoftware = std::to_array({"tcp", "net", "sockets", "udp", "shm", "sm2"});
  const std::string core = absl::AsciiStrToLower(provider.substr(0, provider.find(';')));
  return std::ranges::count(kSoftware, core) > 0 || absl::StartsWith(core, "ofi_");
}

std::unique_ptr<Transport> NewLibfabricTransport(std::shared_ptr<Inventory> inventory,
                                                 std::shared_ptr<PinLedger> ledger,
                                                 LibfabricOptions options) {
  return std::make_unique<libfabric::LibfabricTransport>(std::move(inventory), std::move(ledger),
                                                         std::move(options));
}

}  // namespace rdmad
