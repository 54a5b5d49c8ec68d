#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <sys/types.h>
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/host_port.h"
#include "daemon/base/log.h"
#include "daemon/base/required_hardware.h"
#include "daemon/config/etcd_url.h"
#include "daemon/memory/quota.h"
#include "daemon/pull/delta_policy.h"
#include "daemon/wire/peer.pb.h"
#include "transports/verbs/tuning.h"

namespace rdmad::config {

// The daemon's settings. docs/configuration.md describes each.
struct Options {
  std::string socket;
  std::optional<mode_t> socket_mode;  // Absent leaves it to the umask.
  std::optional<HostPort> metrics;
  std::optional<HostPort> listen;
  std::optional<HostPort> advertise;  // A port of zero means the one that is listened on.
  uint16_t data_port = 0;
  std::optional<HostPort> join;
  std::optional<EtcdUrl> etcd;  // Set instead of `join`.
  std::string tls_dir;          // Both TLS folders are absolute paths, or empty.
  std::string etcd_tls_dir;
  std::optional<wire::Encryption> encrypt;  // As given. EncryptionOf applies the default.
  bool insecure = false;
  std::string cluster = "default";
  std::string node_name;
  std::vector<std::string> transports;      // Empty for the default.
  std::optional<RequiredHardware> require;  // As given. RequirementsOf applies the default.
  std::vector<std::string> devices;
  std::vector<std::string> excluded_devices;
  std::vector<std::pair<std::string, int>> gid_indexes;  // A port pattern, and its GID index.
  bool rdma_cm = false;
  verbs::Tuning tuning;
  std::string libfabric_provider = "efa";
  std::string store;  // An absolute path, or empty.
  bool persist = false;
  int tcp_streams = 4;
  uint64_t host_memory_bytes = 0;
  std::optional<uint64_t> gpu_memory_bytes;
  std::vector<memory::Quota> quotas;
  double rate_limit = 0;  // Bytes a second.
  pull::DeltaMode delta = pull::DeltaMode::kAuto;
  int keep = 2;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  absl::Duration drain = absl::Seconds(30);
  std::optional<int> exit_with;
  bool for_doctor = false;

  // Without TLS, only a check of the caller's uid keeps other users off a loopback port.
  bool AdmitsOnlyOwnUser() const { return listen && tls_dir.empty() && !insecure; }
  // The daemon that `rdmactl doctor` starts holds no weights, so it may call any peer.
  bool CallsOnlyOwnUser() const { return AdmitsOnlyOwnUser() && !for_doctor; }
};

// Text to print instead of running, as for --help.
struct Printout {
  std::string text;
};

// A flag overrides its RDMAD_* variable, which overrides the file that --config names. An error
// says where the bad value came from.
absl::StatusOr<std::variant<Options, Printout>> ParseOptions(int argc, const char* const* argv);

}  // namespace rdmad::config
