#include "daemon/config/transports.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "daemon/config/encryption.h"
#include "transports/discovery/inventory.h"
#include "transports/disk/disk_transport.h"
#include "transports/libfabric/libfabric_transport.h"
#include "transports/pin_ledger.h"
#include "transports/tcp/tcp_transport.h"
#include "transports/verbs/verbs_transport.h"

namespace rdmad::config {
namespace {

// Stands in for the verbs transport under --encrypt all, so that reports say why RDMA is unused.
class RefusedRdma final : public Transport {
 public:
  std::string name() const override { return "verbs"; }

  absl::StatusOr<std::vector<PortInfo>> Discover() override { return Refusal(); }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& /*port_name*/,
                                             PortFailed /*on_failure*/) override {
    return Refusal();
  }

 private:
  static absl::Status Refusal() {
    return Diagnose(
        Problem::kCannotEncrypt,
        Unavailable("--encrypt all leaves out every RDMA port, since RDMA cannot be encrypted"));
  }
};

std::vector<std::string> ChooseLadder(const Options& options) {
  if (EncryptionOf(options) == wire::ENCRYPT_ALL) return {"tcp"};
  if (!options.transports.empty()) return options.transports;
  if (IsSoftwareProvider(options.libfabric_provider)) return {"verbs", "tcp", "libfabric", "disk"};
  return {"verbs", "libfabric", "tcp", "disk"};
}

}  // namespace

absl::StatusOr<std::vector<std::shared_ptr<Transport>>> MakeTransports(
    const Options& options, int threads, const tcp::Tls::Source& certificates) {
  const std::vector<std::string> ladder = ChooseLadder(options);
  const auto allows = [&](const char* name) { return std::ranges::count(ladder, name) > 0; };
  std::map<std::string, std::shared_ptr<Transport>> made;

  if (allows("verbs") || allows("libfabric")) {
    const auto inventory =
        std::make_shared<Inventory>(DeviceFilter{options.devices, options.excluded_devices});
    const auto ledger = std::make_shared<PinLedger>(options.host_memory_bytes);
    made["verbs"] = NewVerbsTransport(
        inventory, ledger,
        {.gid_indexes = options.gid_indexes,
         .prefer_rdma_cm = options.rdma_cm,
         .tuning = options.tuning,
         .libfabric_takes_efa = allows("libfabric") && options.libfabric_provider == "efa"});
    if (allows("libfabric")) {
      made["libfabric"] = NewLibfabricTransport(inventory, ledger,
                                                {.provider = options.libfabric_provider,
                                                 .verbs_explains_absence = allows("verbs"),
                                                 .uses_gpus = options.gpu_memory_bytes != 0U});
    }
  }
  if (allows("tcp") && options.listen) {  // A node that stands alone opens no TCP port.
    const HostPort data_port = {options.listen->host, options.data_port};
    TcpOptions tcp_options = {data_port, options.tcp_streams, threads};
    if (certificates && EncryptionOf(options) != wire::ENCRYPT_NONE) {
      tcp_options.tls = std::make_shared<tcp::Tls>(certificates);
    }
    if (options.CallsOnlyOwnUser()) {
      tcp_options.on_stranger = [](const absl::Status& why) {
        LogWarning("refused a connection to the data port: %s", why.message());
      };
    }
    auto tcp = NewTcpTransport(tcp_options);
    if (!tcp.ok()) {
      return WithAdvice(WithContext(tcp.status(), "cannot listen on " + data_port.ToString()),
                        "Choose another --data-port");
    }
    made["tcp"] = *std::move(tcp);
  }
  if (!options.store.empty()) made["disk"] = NewDiskTransport(options.store);

  std::vector<std::shared_ptr<Transport>> transports;
  for (const std::string& name : ladder) {
    if (made.contains(name)) transports.push_back(made[name]);
  }
  // Listed last, so that TCP counts as the first choice and is not reported as a fallback.
  if (EncryptionOf(options) == wire::ENCRYPT_ALL && options.transports.empty()) {
    transports.push_back(std::make_shared<RefusedRdma>());
  }
  return transports;
}

}  // namespace rdmad::config
