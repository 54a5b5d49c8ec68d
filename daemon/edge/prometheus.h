#pragma once

#include <string>

#include "daemon/metrics/status_report.h"
#include "daemon/metrics/tally.h"

namespace rdmad::edge {

// In Prometheus's text format. The names and labels are public: docs/monitoring.md lists them.
std::string FormatMetrics(const metrics::StatusReport& status, const metrics::Tally& tally);

}  // namespace rdmad::edge
