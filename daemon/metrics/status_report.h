#pragma once

#include <string>

#include "common/text.h"
#include "daemon/actor/supervisor.h"
#include "daemon/base/model_key.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::metrics {

// Each actor answers with the fields that it knows, and the node merges them.
using StatusReport = v1::GetStatusResponse;

inline void SetName(const ModelKey& model, v1::ModelName& name) {
  name.set_name_space(model.name_space);
  name.set_model(model.model);
}

inline StatusReport::Transfer& AddTransfer(StatusReport& report, const char* kind,
                                           const ModelKey& model, uint64_t version,
                                           const std::string& party, absl::Duration age) {
  StatusReport::Transfer& transfer = *report.add_transfers();
  transfer.set_kind(kind);
  SetName(model, *transfer.mutable_name());
  transfer.set_version(version);
  transfer.set_party(party);
  transfer.set_age_seconds(absl::ToDoubleSeconds(age));
  return transfer;
}

inline void ReportChildren(const Supervisor& supervisor, StatusReport& report) {
  for (const Supervisor::ChildReport& child : supervisor.Report()) {
    StatusReport::Actor& actor = *report.add_actors();
    actor.set_name(child.name);
    actor.set_running(child.running);
    actor.set_restarts(child.restarts);
    actor.set_last_failure(Printable(child.last_failure.message()));
  }
}

}  // namespace rdmad::metrics
