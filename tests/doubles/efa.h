#pragma once

// EFA devices, as libibverbs and libefa show them to libfabric's real efa provider. This is a
// library of its own, preloaded ahead of the other doubles: libfabric is linked to these calls, and
// so gets this library's, while rdmad asks the other by name. All of it is used under the lock.

#include <infiniband/verbs.h>

#include <map>
#include <set>
#include <string>

#include "tests/doubles/efa_wire.h"

namespace rdmad::doubles::efa {

inline constexpr uint32_t kMessageBytes = 8928;
inline constexpr uint32_t kSendDepth = 4096;
inline constexpr uint32_t kReceiveDepth = 32768;

struct Device : ibv_device {
  struct Route {
    uint16_t number = 0;
    int handles = 0;
  };

  Ip gid = {};
  std::map<Ip, Route> routes;  // Address handles to the same GID share a number.
  std::set<Ip> answered;
  Clock::time_point busy_until;
  Clock::time_point counter_read_at;
};

inline Device& DeviceOf(const ibv_context* context) {
  return *static_cast<Device*>(context->device);
}

struct Domain : ibv_pd {
  Regions regions;
  int children = 0;
};

struct AddressHandle : ibv_ah {
  Ip gid = {};
};

int PostSend(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** rejected);
int PostReceive(ibv_qp* qp, ibv_recv_wr* first, ibv_recv_wr** rejected);

}  // namespace rdmad::doubles::efa
