#pragma once

// What the catalog knows of versions and their readers, as clients are told it.

#include <cstdint>
#include <string>
#include <vector>

#include "daemon/actor/reply.h"
#include "daemon/catalog/view.h"
#include "daemon/node_context.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {

v1::VersionInfo Summarise(const ModelKey& model, const wire::Version& version,
                          const Members& members);

// Those that are connected, by node.
std::vector<v1::VersionInfo::Reader> ListReaders(const ModelView& view, uint64_t now_micros);

// An empty `name_space`, or `model`, means all of them. Thread-safe.
void ListVersions(const NodeContext& node, const std::string& name_space, const std::string& model,
                  Reply<v1::ListVersionsResponse> reply);

}  // namespace rdmad
