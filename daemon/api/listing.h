#pragma once

#include <string>

#include "daemon/actor/reply.h"
#include "daemon/api/node_handle.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::api {

// An empty `name_space`, or `model`, means all of them. Thread-safe.
void ListVersions(const NodeHandle& node, const std::string& name_space, const std::string& model,
                  Reply<v1::ListVersionsResponse> reply);

}  // namespace rdmad::api
