#pragma once

namespace rdmad {

// The hardware without which a node reports that it is not ready. It serves its clients either way.
struct RequiredHardware {
  bool gpu = false;   // At least one that the daemon may open.
  bool rdma = false;  // At least one port that can be offered to peers.
};

}  // namespace rdmad
