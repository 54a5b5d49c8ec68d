#include "daemon/config/options.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/environment.h"
#include "common/status.h"
#include "common/text.h"
#include "common/unix_socket.h"
#include "common/version.h"
#include "daemon/config/encryption.h"
#include "daemon/config/host_facts.h"
#include "daemon/config/requirements.h"
#include "daemon/config/settings.h"
#include "daemon/config/spelling.h"
#include "daemon/config/toml_file.h"
#include "daemon/config/tuning.h"

namespace rdmad::config {
namespace {

using GivenValues = std::map<std::string, GivenValue>;

constexpr const char* kForDoctor = "for-doctor";

std::string VariableFor(const std::string& name) {
  return "RDMAD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
}

absl::Status NoSuchSetting(absl::string_view origin, absl::string_view name,
                           absl::string_view prefix) {
  const std::string nearest = NearestSetting(name);
  return InvalidArgument(
      "%s: there is no such setting; %s", origin,
      nearest.empty() ? "see rdmad --help" : absl::StrCat("did you mean ", prefix, nearest, "?"));
}

// Fills `given`. For --help and --version, returns the text to print instead.
absl::StatusOr<std::optional<Printout>> ReadFlags(int argc, const char* const* argv,
                                                  GivenValues& given) {
  CLI::App app("Moves model weights between nodes, over RDMA where it can.", "rdmad");
  app.footer("Each flag also has a variable, as in RDMAD_NODE_NAME, and a key in the config file.");
  app.set_version_flag("--version", absl::StrCat("rdmad ", ReleaseVersion()));
  app.option_defaults()->take_last();
  app.allow_extras();
  app.add_option("--config", "A TOML file of settings")->type_name("FILE");
  app.add_flag(absl::StrCat("--", kForDoctor))->group("");  // Not for users.
  for (const Setting& setting : AllSettings()) {
    const std::string flag = absl::StrCat("--", setting.name);
    if (setting.value_name == nullptr) {
      app.add_flag(flag)->description(setting.help);
    } else {
      app.add_option(flag)->description(setting.help)->type_name(setting.value_name);
    }
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion&) {
    return Printout{app.version() + "\n"};
  } catch (const CLI::CallForHelp&) {
    return Printout{app.help()};
  } catch (const CLI::ParseError& error) {
    return InvalidArgument("%s; see rdmad --help", error.what());
  }
  if (const std::vector<std::string> extras = app.remaining(); !extras.empty()) {
    const absl::string_view flag =
        absl::string_view(extras.front()).substr(0, extras.front().find('='));
    return NoSuchSetting(Quote(flag), absl::StripPrefix(flag, "--"), "--");
  }
  for (const CLI::Option* flag : app.parse_order()) {
    given[flag->get_single_name()] = {flag->results().back(), flag->get_name()};
  }
  return std::nullopt;
}

void ReadVariable(const std::string& name, GivenValues& given) {
  const std::string value = GetVariable(VariableFor(name).c_str());
  if (!value.empty()) given.try_emplace(name, GivenValue{value, VariableFor(name)});
}

// `rdmactl doctor` starts a temporary daemon when none is running. The temporary daemon must treat
// the ports as the real daemon would, but must not join its cluster or touch its versions.
void KeepApart(Options& options) {
  options.for_doctor = true;
  options.listen = HostPort{"127.0.0.1", 0};
  options.advertise.reset();
  options.join.reset();
  options.etcd.reset();
  options.etcd_tls_dir.clear();
  options.data_port = 0;
  options.persist = false;
  options.metrics.reset();
  options.require = RequiredHardware();  // The doctor reports what is missing, and must not wait.
  options.drain = absl::ZeroDuration();
  options.log_format = LogFormat::kText;
}

absl::Status CheckStore(const Options& options) {
  if (!options.store.empty()) return absl::OkStatus();
  if (options.persist) return InvalidArgument("--persist writes to the store; add --store DIR");
  if (options.transports != std::vector<std::string>{"disk"}) return absl::OkStatus();
  return InvalidArgument("--transports disk needs a shared folder; add --store DIR");
}

absl::Status CheckNetwork(const Options& options) {
  if (!options.listen) {
    if (!options.join && !options.etcd && !options.advertise && options.data_port == 0) {
      return absl::OkStatus();
    }
    return InvalidArgument(
        "--join, --advertise and --data-port are for a node with peers; add --listen HOST:PORT");
  }
  RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(*options.listen));
  if (options.insecure || !options.tls_dir.empty() ||
      std::ranges::all_of(addresses, &SocketAddress::IsLoopback)) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "--listen %s is not loopback, so whoever reaches that port could read every model; run "
      "`rdmactl certs DIR` and add --tls-dir DIR, or add --insecure if the network is private",
      options.listen->ToString());
}

absl::Status CheckEtcd(const Options& options) {
  if (!options.etcd) {
    if (options.etcd_tls_dir.empty()) return absl::OkStatus();
    return InvalidArgument("--etcd-tls-dir is for etcd; add --join etcd://HOST:PORT");
  }
  if (options.insecure || !options.etcd_tls_dir.empty()) return absl::OkStatus();
  for (const HostPort& member : options.etcd->members) {
    const absl::StatusOr<std::vector<SocketAddress>> addresses = Resolve(member);
    if (addresses.ok() && std::ranges::all_of(*addresses, &SocketAddress::IsLoopback)) continue;
    return InvalidArgument(
        "etcd at %s is not on loopback, so without TLS others could change the catalog; add "
        "--etcd-tls-dir DIR, or --insecure if the network is private",
        member.ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::variant<Options, Printout>> ParseOptions(int argc, const char* const* argv) {
  GivenValues given;  // Whatever is added first wins.
  RDMAD_ASSIGN_OR_RETURN(const std::optional<Printout> printout, ReadFlags(argc, argv, given));
  if (printout) return *printout;
  const bool for_doctor = given.erase(kForDoctor) > 0;
  ReadVariable("config", given);
  for (const Setting& setting : AllSettings()) ReadVariable(setting.name, given);
  if (const auto config = given.extract("config")) {
    RDMAD_ASSIGN_OR_RETURN(GivenValues from_file, ReadTomlFile(config.mapped().text));
    given.merge(from_file);
  }

  Options options = {.socket = DefaultSocketPath(),
                     .node_name = HostName(),
                     .host_memory_bytes = MemoryLimitBytes() / 2};
  for (const auto& [name, value] : given) {
    const auto setting = std::ranges::find(AllSettings(), name, &Setting::name);
    if (setting == AllSettings().end()) {
      return NoSuchSetting(value.origin, name, "");
    }
    RDMAD_RETURN_IF_ERROR(WithContext(setting->apply(value.text, options), value.origin));
  }
  CompleteTuning(given, options.tuning);
  RDMAD_RETURN_IF_ERROR(CheckEncrypt(options));
  RDMAD_RETURN_IF_ERROR(CheckStore(options));
  RDMAD_RETURN_IF_ERROR(CheckRequire(options));
  if (for_doctor) KeepApart(options);
  RDMAD_RETURN_IF_ERROR(CheckNetwork(options));
  RDMAD_RETURN_IF_ERROR(CheckEtcd(options));
  return options;
}

}  // namespace rdmad::config
