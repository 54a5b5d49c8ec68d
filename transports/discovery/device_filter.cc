#include "transports/discovery/device_filter.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "transports/finding.h"

namespace rdmad {

bool NamesPort(const std::string& pattern, const std::string& port_name) {
  const std::string device = port_name.substr(0, port_name.rfind(':'));
  return fnmatch(pattern.c_str(), port_name.c_str(), 0) == 0 ||
         fnmatch(pattern.c_str(), device.c_str(), 0) == 0;
}

absl::Status DeviceFilter::Check(const std::string& port_name) const {
  const auto names_it = [&](const std::string& pattern) { return NamesPort(pattern, port_name); };
  absl::Status verdict;
  if (const auto found = std::ranges::find_if(excluded, names_it); found != excluded.end()) {
    verdict = FailedPrecondition("--exclude-devices has %s", Quote(*found));
  } else if (!allowed.empty() && std::ranges::none_of(allowed, names_it)) {
    verdict =
        FailedPrecondition("it is not among --devices %s", Quote(absl::StrJoin(allowed, ",")));
  }
  return Diagnose(Problem::kDeviceExcluded, verdict);
}

}  // namespace rdmad
