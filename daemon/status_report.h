#pragma once

#include <string>

#include "common/text.h"
#include "daemon/actor/supervisor.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {

// Each actor answers with the fields that it knows, and the node merges them.
using StatusReport = v1::GetStatusResponse;

inline void ReportChildren(const Supervisor& supervisor, StatusReport& report) {
  for (const Supervisor::ChildReport& child : supervisor.Report()) {
    StatusReport::Actor& actor = *report.add_actors();
    actor.set_name(child.name);
    actor.set_running(child.running);
    actor.set_restarts(child.restarts);
    actor.set_last_failure(Printable(child.last_failure.message()));
  }
}

}  // namespace rdmad
