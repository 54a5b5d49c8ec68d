#pragma once

#include <memory>
#include <vector>

#include "daemon/actor/reply.h"
#include "daemon/node_context.h"
#include "rdmad/v1/daemon.pb.h"
#include "transports/transport.h"

namespace rdmad {

// Tests every GPU, and its rung with each of the RDMA `ports`, on workers.
void ExamineGpus(const NodeContext& node, std::vector<std::shared_ptr<Port>> ports,
                 Reply<v1::TestGpusResponse> reply);

}  // namespace rdmad
