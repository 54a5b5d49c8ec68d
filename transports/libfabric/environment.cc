#include "transports/libfabric/environment.h"

#include <array>
#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "common/text.h"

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
    {"FI_EFA_TX_IOV_LIMIT", Always},
    {"FI_EFA_RX_IOV_LIMIT", Always},
    {"FI_EFA_IFACE", [](const std::string& value) { return value.empty(); }},
    {"FI_EFA_USE_DEVICE_RDMA", [](const std::string& value) { return !ParseSwitch(value); }},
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

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
std::vector<Finding> VetEnvironment() {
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
  // Distributions link libfabric to PSM libraries, which would take over signals and CPU affinity.
  for (const char* name : {"IPATH_NO_BACKTRACE", "IPATH_NO_CPUAFFINITY", "HFI_NO_BACKTRACE"}) {
    setenv(name, "1", /*replace=*/0);
  }
  return findings;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace rdmad::libfabric
