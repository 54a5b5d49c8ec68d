#include "daemon/config/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"
#include "common/unix_socket.h"
#include "daemon/base/limits.h"
#include "daemon/config/encryption.h"
#include "daemon/config/requirements.h"
#include "daemon/config/sharing.h"
#include "daemon/config/tuning.h"
#include "transports/segment.h"

namespace rdmad::config {
namespace {

constexpr int kMaxTcpStreams = 64;
constexpr int kMaxDrainSeconds = 3600;

template <typename Field, typename Value>
absl::Status Set(Field& field, const absl::StatusOr<Value>& value) {
  if (value.ok()) field = static_cast<Field>(*value);
  return value.status();
}

absl::StatusOr<int> ParseNumber(const std::string& text, int least, int most) {
  int number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= least && number <= most) return number;
  return InvalidArgument("%s is not a whole number from %d to %d", Quote(text), least, most);
}

absl::Status SetSocket(const std::string& value, Options& options) {
  options.socket = value;
  return CheckSocketPath(value);
}

absl::Status SetSocketAccess(const std::string& value, Options& options) {
  for (const auto& [name, mode] : {std::pair("owner", 0600), {"group", 0660}, {"all", 0666}}) {
    if (!absl::EqualsIgnoreCase(value, name)) continue;
    options.socket_mode = mode;
    return absl::OkStatus();
  }
  return InvalidArgument("%s is not owner, group or all", Quote(value));
}

absl::Status SetMetrics(const std::string& value, Options& options) {
  RDMAD_ASSIGN_OR_RETURN(options.metrics, HostPort::Parse(value));
  return options.metrics->port != 0 ? absl::OkStatus()
                                    : InvalidArgument("give a port other than 0");
}

absl::Status SetAdvertise(const std::string& value, Options& options) {
  const absl::StatusOr<HostPort> full = HostPort::Parse(value);
  const absl::StatusOr<HostPort> host_only = HostPort::Parse(value + ":0");
  return Set(options.advertise, host_only.ok() ? host_only : full);
}

absl::Status SetJoin(const std::string& value, Options& options) {
  if (absl::StartsWith(value, EtcdUrl::kScheme)) return Set(options.etcd, EtcdUrl::Parse(value));
  const absl::StatusOr<HostPort> host = HostPort::Parse(value);
  if (!host.ok() && absl::StrContains(value, "://")) {
    return WithAdvice(host.status(), "For etcd, with TLS or without, write etcd://HOST:PORT");
  }
  return Set(options.join, host);
}

absl::StatusOr<std::string> ParseTlsFolder(const std::string& value) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(value, error);
  if (value.empty() || absl::StrContains(value, '\0') || error) {
    return InvalidArgument("%s is not a folder; name the one that has ca.crt", Quote(value));
  }
  return folder.string();
}

absl::StatusOr<bool> ParseSwitch(const std::string& text) {
  bool on = false;
  if (absl::SimpleAtob(text, &on)) return on;
  return InvalidArgument("%s is neither true nor false", Quote(text));
}

std::vector<std::string> SplitList(absl::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar(", \t"), absl::SkipWhitespace());
}

absl::Status SetTransports(const std::string& value, Options& options) {
  constexpr auto kNames = std::to_array({"verbs", "libfabric", "tcp", "disk"});
  options.transports.clear();
  for (const std::string& name : SplitList(absl::AsciiStrToLower(value))) {
    if (std::ranges::count(kNames, name) == 0) {
      return InvalidArgument("%s is not a transport; list some of verbs, libfabric, tcp and disk",
                             Quote(name));
    }
    if (std::ranges::count(options.transports, name) == 0) options.transports.push_back(name);
  }
  if (!options.transports.empty()) return absl::OkStatus();
  return InvalidArgument("it lists no transport; give some of verbs, libfabric, tcp and disk");
}

absl::StatusOr<std::vector<std::string>> ParsePorts(const std::string& value) {
  std::vector<std::string> patterns = SplitList(value);
  for (const std::string& pattern : patterns) {
    if (pattern[0] != '^' && pattern[0] != '=') continue;
    return InvalidArgument(
        "%s is in NCCL's form; give names such as mlx5_0, mlx5_1:1 or 'mlx5_*', and leave ports "
        "out with --exclude-devices",
        Quote(pattern));
  }
  return patterns;
}

absl::Status SetGidIndexes(const std::string& value, Options& options) {
  options.gid_indexes.clear();
  for (const std::string& rule : SplitList(absl::StrReplaceAll(value, {{" = ", "="}}))) {
    const size_t equals = rule.find('=');
    const absl::StatusOr<int> index = ParseNumber(rule.substr(equals + 1), 0, UINT8_MAX);
    RDMAD_RETURN_IF_ERROR(WithAdvice(index.status(), "Write PORT=INDEX, as in mlx5_0:1=3"));
    options.gid_indexes.emplace_back(equals == std::string::npos ? "*" : rule.substr(0, equals),
                                     *index);
  }
  return absl::OkStatus();
}

absl::Status SetProvider(const std::string& value, Options& options) {
  options.libfabric_provider = absl::AsciiStrToLower(absl::StripAsciiWhitespace(value));
  return CheckName("provider", options.libfabric_provider);
}

absl::Status SetStore(const std::string& value, Options& options) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(value, error);
  const std::filesystem::file_status status = std::filesystem::status(folder, error);
  if (value.empty() || absl::StrContains(value, '\0') || absl::StrContains(value, "://") ||
      (exists(status) && !is_directory(status))) {
    return InvalidArgument("%s is not a folder; name one that every node has mounted",
                           Quote(value));
  }
  if (value[0] == '~') return InvalidArgument("%s starts with ~; give the full path", Quote(value));
  options.store = folder;
  return absl::OkStatus();
}

absl::Status SetHostMemory(const std::string& value, Options& options) {
  RDMAD_RETURN_IF_ERROR(Set(options.host_memory_bytes, ParseSize(value)));
  if (options.host_memory_bytes >= 4 * kKiB) return absl::OkStatus();
  return InvalidArgument("%s is less than one page; give a unit, as in 8GiB", Quote(value));
}

absl::Status SetGpuMemory(const std::string& value, Options& options) {
  RDMAD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseSize(value));
  options.gpu_memory_bytes = bytes;
  if (bytes == 0 || bytes >= kGpuPageBytes) return absl::OkStatus();
  return InvalidArgument("%s is less than a GPU's page; give a unit, as in 8GiB, or 0",
                         Quote(value));
}

absl::Status SetDelta(const std::string& value, Options& options) {
  for (const auto& [name, mode] : {std::pair("auto", pull::DeltaMode::kAuto),
                                   {"always", pull::DeltaMode::kAlways},
                                   {"never", pull::DeltaMode::kNever}}) {
    if (!absl::EqualsIgnoreCase(value, name)) continue;
    options.delta = mode;
    return absl::OkStatus();
  }
  return InvalidArgument("%s is not auto, always or never", Quote(value));
}

absl::Status SetLogLevel(const std::string& value, Options& options) {
  const std::optional<LogLevel> level = ParseLogLevel(absl::AsciiStrToLower(value));
  if (!level) return InvalidArgument("%s is not debug, info, warning, error or off", Quote(value));
  options.log_level = *level;
  return absl::OkStatus();
}

absl::Status SetLogFormat(const std::string& value, Options& options) {
  const std::string name = absl::AsciiStrToLower(value);
  if (name != "text" && name != "json")
    return InvalidArgument("%s is neither text nor json", Quote(value));
  options.log_format = name == "json" ? LogFormat::kJson : LogFormat::kText;
  return absl::OkStatus();
}

absl::Status SetDrain(const std::string& value, Options& options) {
  RDMAD_ASSIGN_OR_RETURN(const int seconds, ParseNumber(value, 0, kMaxDrainSeconds));
  options.drain = absl::Seconds(seconds);
  return absl::OkStatus();
}

absl::Status SetExitWith(const std::string& value, Options& options) {
  RDMAD_ASSIGN_OR_RETURN(options.exit_with, ParseNumber(value, 1, INT32_MAX));
  if (options.exit_with == getppid()) return absl::OkStatus();
  return InvalidArgument("process %s is not the daemon's parent; start the daemon from it",
                         Quote(value));
}

constexpr auto kSettings = std::to_array<Setting>({
    {"socket", "PATH", "Where local clients connect", SetSocket},
    {"socket-access", "WHO", "Who may connect: owner, group or all (default: as the umask says)",
     SetSocketAccess},
    {"listen", "HOST:PORT", "Control port for peers; without it the node stands alone",
     [](const std::string& v, Options& o) { return Set(o.listen, HostPort::Parse(v)); }},
    {"advertise", "HOST[:PORT]", "The address that peers should use, if not --listen's",
     SetAdvertise},
    {"data-port", "PORT", "Port for weights over TCP (default: any free one)",
     [](const std::string& v, Options& o) {
       return Set(o.data_port, ParseNumber(v, 0, UINT16_MAX));
     }},
    {"join", "HOST:PORT|etcd://...",
     "The daemon that hosts the catalog (default: this one), or etcd://H:P,H:P[/PREFIX]", SetJoin},
    {"tls-dir", "DIR", "ca.crt, tls.crt and tls.key, for mutual TLS between daemons",
     [](const std::string& v, Options& o) { return Set(o.tls_dir, ParseTlsFolder(v)); }},
    {"encrypt", "WHAT",
     "tcp, all (which refuses RDMA and the store) or none (default: tcp with --tls-dir)",
     SetEncrypt},
    {"etcd-tls-dir", "DIR", "ca.crt, and optionally tls.crt and tls.key, for TLS to etcd",
     [](const std::string& v, Options& o) { return Set(o.etcd_tls_dir, ParseTlsFolder(v)); }},
    {"insecure", nullptr, "Without TLS, allow other users' and hosts' peers, and etcd off loopback",
     [](const std::string& v, Options& o) { return Set(o.insecure, ParseSwitch(v)); }},
    {"cluster", "ID", "Must be the same on every node",
     [](const std::string& v, Options& o) { return CheckName("cluster ID", o.cluster = v); }},
    {"node-name", "NAME", "Unique in the cluster (default: the host name)",
     [](const std::string& v, Options& o) { return CheckName("node name", o.node_name = v); }},
    {"transports", "LIST", "Allowed between nodes, best first (default: verbs,libfabric,tcp,disk)",
     SetTransports},
    {"require", "LIST", "Not ready without: gpu, rdma or none (default: what --transports needs)",
     SetRequire},
    {"devices", "LIST", "Use only these RDMA devices or ports; * is a wildcard",
     [](const std::string& v, Options& o) { return Set(o.devices, ParsePorts(v)); }},
    {"exclude-devices", "LIST", "Never use these RDMA devices or ports",
     [](const std::string& v, Options& o) { return Set(o.excluded_devices, ParsePorts(v)); }},
    {"gid-index", "[PORT=]N,...", "Use this GID, instead of choosing by type and address",
     SetGidIndexes},
    {"rdma-cm", nullptr, "Connect all verbs ports through rdma_cm, not only iWARP ones",
     [](const std::string& v, Options& o) { return Set(o.rdma_cm, ParseSwitch(v)); }},
    {"traffic-class", "N", "The IP traffic class on RoCE (default: NCCL_IB_TC)", SetTrafficClass},
    {"service-level", "N", "The service level (default: NCCL_IB_SL)", SetServiceLevel},
    {"pkey", "KEY", "The InfiniBand partition, as in 0x8001 (default: NCCL's, or the first shared)",
     SetPartitionKey},
    {"queue-pairs", "N", "For each rail (default: NCCL_IB_QPS_PER_CONNECTION, or 2 on RoCE)",
     SetQueuePairs},
    {"relaxed-ordering", "on|off", "Let NICs reorder PCIe transfers (default: NCCL's, or on)",
     SetRelaxedOrdering},
    {"libfabric-provider", "NAME", "The provider for the libfabric transport (default: efa)",
     SetProvider},
    {"store", "DIR", "A shared folder, for the disk transport", SetStore},
    {"persist", nullptr, "Also write every commit to the store, and restore from it",
     [](const std::string& v, Options& o) { return Set(o.persist, ParseSwitch(v)); }},
    {"tcp-streams", "N", "Connections to each peer over TCP (default: 4)",
     [](const std::string& v, Options& o) {
       return Set(o.tcp_streams, ParseNumber(v, 1, kMaxTcpStreams));
     }},
    {"host-memory", "SIZE", "Budget for weights (default: half the memory limit)", SetHostMemory},
    {"gpu-memory", "SIZE", "The most to take of each GPU's free memory, or 0 (default: a tenth)",
     SetGpuMemory},
    {"memory-quota", "NAMESPACE[/MODEL]=SIZE,...", "Limits on host memory; * gives each its own",
     [](const std::string& v, Options& o) { return Set(o.quotas, ParseQuotas(v)); }},
    {"rate-limit", "RATE", "The most to send, and to receive, as in 100Gb/s (default: no limit)",
     [](const std::string& v, Options& o) { return Set(o.rate_limit, ParseRate(v)); }},
    {"delta", "WHEN", "Fetch only what changed: auto, always or never (default: auto)", SetDelta},
    {"keep", "N", "Versions kept of each model (default: 2)",
     [](const std::string& v, Options& o) { return Set(o.keep, ParseNumber(v, 1, kMaxKeep)); }},
    {"metrics", "HOST:PORT", "Serve /metrics, /healthz and /readyz over HTTP", SetMetrics},
    {"drain-seconds", "N", "How long transfers may go on after SIGTERM (default: 30)", SetDrain},
    {"log-format", "FORMAT", "text or json (default: text)", SetLogFormat},
    {"log-level", "LEVEL", "debug, info, warning, error or off (default: info)", SetLogLevel},
    {"exit-with", "PID", "Stop when this process, the daemon's parent, ends", SetExitWith},
});

}  // namespace

std::span<const Setting> AllSettings() { return kSettings; }

}  // namespace rdmad::config
