#pragma once

#include <memory>
#include <vector>

#include "daemon/actor/reply.h"
#include "daemon/fabric/dependencies.h"
#include "rdmad/v1/daemon.pb.h"
#include "transports/transport.h"

namespace rdmad::fabric {

// Tests every GPU, and its rung with each of the RDMA `ports`, on workers.
void ExamineGpus(const Dependencies& deps, std::vector<std::shared_ptr<Port>> ports,
                 Reply<v1::TestGpusResponse> reply);

}  // namespace rdmad::fabric
