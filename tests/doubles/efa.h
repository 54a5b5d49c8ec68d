#pragma once

// The objects behind the libfabric double, which has one provider: efa.

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <atomic>
#include <string>

#include "tests/doubles/wire.h"

namespace rdmad::doubles {

struct EfaDomain : fid_domain {
  std::string nic;
  int memory_mode = 0;
  bool native_read = false;
  bool has_options = false;  // Those of libfabric 1.18.
  bool has_dma_buf = false;  // Since 1.20.
  std::atomic<bool> requires_peer_to_peer = false;
  Regions regions;
  int children = 0;
};

// Fills in the domain's means of making endpoints and their queues.
void AddEndpointOperations(fi_ops_domain& operations);

int OpenEventQueue(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** out, void* context);

}  // namespace rdmad::doubles
