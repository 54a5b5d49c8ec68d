#pragma once

#include "daemon/actor/reply.h"
#include "daemon/api/node_handle.h"
#include "daemon/catalog/model_record.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::api {

// Removes one version, or the whole model if `version` is empty, from the catalog and then from the
// store. Thread-safe.
void Remove(const NodeHandle& node, const ModelKey& model, std::optional<uint64_t> version,
            Reply<v1::RemoveResponse> reply);

}  // namespace rdmad::api
