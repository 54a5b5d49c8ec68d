#include "daemon/config/requirements.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"
#include "transports/libfabric/libfabric_transport.h"

namespace rdmad::config {
namespace {

// How many entries of --transports use RDMA.
size_t CountRdmaTransports(const Options& options) {
  return std::ranges::count_if(options.transports, [&](const std::string& name) {
    return name == "verbs" ||
           (name == "libfabric" && !IsSoftwareProvider(options.libfabric_provider));
  });
}

}  // namespace

absl::Status SetRequire(const std::string& value, Options& options) {
  const std::vector<std::string> names =
      absl::StrSplit(absl::AsciiStrToLower(value), absl::ByAnyChar(", \t"), absl::SkipWhitespace());
  options.require = RequiredHardware();
  if (names == std::vector<std::string>{"none"}) return absl::OkStatus();
  const auto is_known = [](const std::string& name) { return name == "gpu" || name == "rdma"; };
  if (names.empty() || !std::ranges::all_of(names, is_known)) {
    return InvalidArgument("%s is not gpu, rdma, gpu,rdma or none", Quote(value));
  }
  options.require = {.gpu = std::ranges::count(names, "gpu") > 0,
                     .rdma = std::ranges::count(names, "rdma") > 0};
  return absl::OkStatus();
}

RequiredHardware RequirementsOf(const Options& options) {
  const bool has_only_rdma =
      !options.transports.empty() && CountRdmaTransports(options) == options.transports.size();
  return options.require.value_or(RequiredHardware{.rdma = options.listen && has_only_rdma});
}

absl::Status CheckRequire(const Options& options) {
  const RequiredHardware required = RequirementsOf(options);
  if (required.gpu && options.gpu_memory_bytes == 0U) {
    return InvalidArgument(
        "--require gpu contradicts --gpu-memory 0, which keeps the daemon off the GPUs; leave out "
        "one of the two");
  }
  if (required.rdma && options.encrypt == wire::ENCRYPT_ALL) {
    return InvalidArgument(
        "--require rdma contradicts --encrypt all, which refuses RDMA; leave out one of the two");
  }
  if (required.rdma && !options.transports.empty() && CountRdmaTransports(options) == 0) {
    return InvalidArgument(
        "--require rdma contradicts --transports, which allows no RDMA; add verbs there, or "
        "libfabric for EFA");
  }
  return absl::OkStatus();
}

}  // namespace rdmad::config
