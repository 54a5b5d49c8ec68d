#pragma once

#include <string>

#include "daemon/monitor/tally.h"
#include "daemon/status_report.h"

namespace rdmad {

// In Prometheus's text format. The names and labels are public: docs/monitoring.md lists them.
std::string FormatMetrics(const StatusReport& status, const Tally& tally);

}  // namespace rdmad
