#include "daemon/config/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"
#include "common/unix_socket.h"
#include "daemon/limits.h"

namespace rdmad {
namespace {

constexpr int kMaxTcpStreams = 64;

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

absl::Status SetAdvertise(const std::string& value, Options& options) {
  const absl::StatusOr<HostPort> full = HostPort::Parse(value);
  const absl::StatusOr<HostPort> host_only = HostPort::Parse(value + ":0");
  return Set(options.advertise, host_only.ok() ? host_only : full);
}

absl::Status SetJoin(const std::string& value, Options& options) {
  if (absl::StartsWith(value, "etcd://")) {
    return InvalidArgument(
        "this release has only the built-in catalog; give one daemon's HOST:PORT");
  }
  return Set(options.join, HostPort::Parse(value));
}

absl::Status SetInsecure(const std::string& value, Options& options) {
  if (absl::SimpleAtob(value, &options.insecure)) return absl::OkStatus();
  return InvalidArgument("%s is neither true nor false", Quote(value));
}

absl::Status SetTransports(const std::string& value, Options& options) {
  options.transports.clear();
  for (const absl::string_view word : absl::StrSplit(value, ',', absl::SkipWhitespace())) {
    const std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(word));
    if (name == "verbs" || name == "tcp") {
      if (std::ranges::count(options.transports, name) == 0) options.transports.push_back(name);
    } else if (name != "libfabric" && name != "disk") {  // Allowing these is harmless.
      return InvalidArgument("%s is not a transport; list some of verbs and tcp", Quote(name));
    }
  }
  if (!options.transports.empty()) return absl::OkStatus();
  return InvalidArgument("%s has no transport of this release; list verbs or tcp", Quote(value));
}

absl::Status SetHostMemory(const std::string& value, Options& options) {
  RDMAD_RETURN_IF_ERROR(Set(options.host_memory_bytes, ParseSize(value)));
  if (options.host_memory_bytes >= 4 * kKiB) return absl::OkStatus();
  return InvalidArgument("%s is less than one page; give a unit, as in 8GiB", Quote(value));
}

absl::Status SetLogLevel(const std::string& value, Options& options) {
  const std::optional<LogLevel> level = ParseLogLevel(absl::AsciiStrToLower(value));
  if (!level) return InvalidArgument("%s is not debug, info, warning, error or off", Quote(value));
  options.log_level = *level;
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
    {"listen", "HOST:PORT", "Control port for peers; without it the node stands alone",
     [](const std::string& v, Options& o) { return Set(o.listen, HostPort::Parse(v)); }},
    {"advertise", "HOST[:PORT]", "The address that peers should use, if not --listen's",
     SetAdvertise},
    {"data-port", "PORT", "Port for weights over TCP (default: any free one)",
     [](const std::string& v, Options& o) {
       return Set(o.data_port, ParseNumber(v, 0, UINT16_MAX));
     }},
    {"join", "HOST:PORT", "The daemon that hosts the catalog (default: this one)", SetJoin},
    {"insecure", nullptr, "Allow --listen off loopback, with no authentication", SetInsecure},
    {"cluster", "ID", "Must be the same on every node",
     [](const std::string& v, Options& o) { return CheckName("cluster ID", o.cluster = v); }},
    {"node-name", "NAME", "Unique in the cluster (default: the host name)",
     [](const std::string& v, Options& o) { return CheckName("node name", o.node_name = v); }},
    {"transports", "LIST", "Allowed between nodes, best first (default: verbs,tcp)", SetTransports},
    {"tcp-streams", "N", "Connections to each peer over TCP (default: 4)",
     [](const std::string& v, Options& o) {
       return Set(o.tcp_streams, ParseNumber(v, 1, kMaxTcpStreams));
     }},
    {"host-memory", "SIZE", "Budget for weights (default: half the memory limit)", SetHostMemory},
    {"keep", "N", "Versions kept of each model (default: 2)",
     [](const std::string& v, Options& o) { return Set(o.keep, ParseNumber(v, 1, kMaxKeep)); }},
    {"log-level", "LEVEL", "debug, info, warning, error or off (default: info)", SetLogLevel},
    {"exit-with", "PID", "Stop when this process, the daemon's parent, ends", SetExitWith},
});

}  // namespace

std::span<const Setting> AllSettings() { return kSettings; }

}  // namespace rdmad
