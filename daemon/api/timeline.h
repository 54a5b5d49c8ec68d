#pragma once

#include <optional>

#include "daemon/actor/reply.h"
#include "daemon/api/node_handle.h"
#include "daemon/catalog/model_record.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::api {

// Asks every node what it did for that version, or else for the newest. Thread-safe.
void GatherTimeline(const NodeHandle& node, const ModelKey& model, std::optional<uint64_t> version,
                    Reply<v1::GetTimelineResponse> reply);

}  // namespace rdmad::api
