#include "transports/libfabric/environment.h"

#include <sys/mman.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/dynamic_library.h"
#include "common/environment.h"
#include "common/text.h"
#include "transports/libfabric/library.h"

namespace rdmad::libfabric {
namespace {

std::optional<bool> ParseSwitch(const std::string& value) {
  const std::string word = absl::AsciiStrToLower(value);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

bool IsOn(const char* name) { return ParseSwitch(GetVariable(name)).value_or(false); }

struct Hazard {
  const char* variable;
  bool (*is_fatal)(const std::string& value);
};

bool Always(const std::string& /*value*/) { return true; }

constexpr auto kHazards = std::to_array<Hazard>({
    {"FI_EFA_MTU_SIZE", Always},
    {"FI_EFA_SHM_MAX_MEDIUM_SIZE", Always},
    {"FI_EFA_TX_IOV_LIMIT", Always},
    {"FI_EFA_RX_IOV_LIMIT", Always},
    {"FI_EFA_IFACE", [](const std::string& value) { return value.empty(); }},
    {kDeviceRdmaVariable, [](const std::string& value) { return !ParseSwitch(value); }},
    {"FI_EFA_TX_MIN_CREDITS",
     [](const std::string& value) {
       int credits = 0;
       return !absl::SimpleAtoi(value, &credits) || credits <= 0;
     }},
    {"FI_EFA_USE_HUGE_PAGE",
     [](const std::string& value) {
       const bool fork_safe = IsOn("FI_EFA_FORK_SAFE") || !GetVariable("RDMAV_FORK_SAFE").empty() ||
                              !GetVariable("IBV_FORK_SAFE").empty();
       return fork_safe && ParseSwitch(value).value_or(false);
     }},
});

// Defaults for variables that the user has not set.
constexpr auto kDefaults = std::to_array<std::pair<const char*, const char*>>({
    // These size pools for messages that come early or out of order, and we send no messages.
    {"FI_EFA_RX_COPY_UNEXP", "0"},
    {"FI_EFA_RX_COPY_OOO", "0"},
    {"FI_EFA_RECVWIN_SIZE", "16"},
    // The host's huge pages are better left to weights, and to NCCL.
    {"FI_EFA_USE_HUGE_PAGE", "0"},
    // Distributions link libfabric to PSM libraries, which would take over signals and affinity.
    {"IPATH_NO_BACKTRACE", "1"},
    {"IPATH_NO_CPUAFFINITY", "1"},
    {"HFI_NO_BACKTRACE", "1"},
});

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
std::vector<Finding> VetEnvironment(const std::string& provider) {
  std::vector<Finding> findings;
  for (const auto& [variable, is_fatal] : kHazards) {
    const char* value = std::getenv(variable);
    if (value == nullptr || !is_fatal(value)) continue;
    findings.push_back(
        {Problem::kLibfabricEnvironment, absl::StrCat(variable, " is set to ", Quote(value))});
    unsetenv(variable);
  }
  // Otherwise a self-test would pass through shared memory, and prove nothing about the NIC.
  setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", /*replace=*/1);
  // 1.17 would still give each endpoint 14 MiB for shared memory, and a file in /dev/shm that a
  // kill leaves behind. It gives up on shm only if the queues cannot fit, so ask for huge ones.
  if (provider == kEfa) setenv("FI_SHM_RX_SIZE", "1073741824", /*replace=*/1);
  for (const auto& [name, value] : kDefaults) setenv(name, value, /*replace=*/0);
  // 1.17 parses this variable as a number, so rewrite words such as "true".
  if (const std::optional<bool> is_on = ParseSwitch(GetVariable(kDeviceRdmaVariable))) {
    setenv(kDeviceRdmaVariable, *is_on ? "1" : "0", /*replace=*/1);
  }
  return findings;
}

void KeepLibfabricOffGpus() { setenv("FI_HMEM", "system", /*replace=*/1); }

DeviceRdmaDefault::DeviceRdmaDefault() {
  if (std::getenv(kDeviceRdmaVariable) != nullptr) return;
  const std::string setting = absl::StrCat(kDeviceRdmaVariable, "=1");
  // It becomes part of the environment, and so is never unmapped.
  void* shared =
      mmap(nullptr, setting.size() + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return;
  putenv(static_cast<char*>(std::memcpy(shared, setting.c_str(), setting.size() + 1)));
  value_ = static_cast<char*>(shared) + setting.size() - 1;
}
// NOLINTEND(concurrency-mt-unsafe)

std::string ExplainLackOfCuda() {
  if (const std::string allowed = absl::AsciiStrToLower(GetVariable("FI_HMEM"));
      !allowed.empty() && !absl::StrContains(allowed, "cuda")) {
    return absl::StrCat("FI_HMEM is ", Quote(allowed), ", which leaves out cuda");
  }
  if (DynamicLibrary("libcudart.so").status().ok()) {
    return "it was built without CUDA, or CUDA was not ready when the daemon started";
  }
  return "it was built without CUDA, or needs libcudart.so, by just that name, which is not on the "
         "library path";
}

}  // namespace rdmad::libfabric
