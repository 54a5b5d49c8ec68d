#pragma once

#include "daemon/actor/reply.h"
#include "daemon/catalog/model_record.h"
#include "daemon/node_context.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {

// Takes one version, or with none the whole model, out of the catalog and then out of the store.
// Thread-safe.
void Remove(const NodeContext& node, const ModelKey& model, std::optional<uint64_t> version,
            Reply<v1::RemoveResponse> reply);

}  // namespace rdmad
