#pragma once

#include <string>

#include "absl/time/time.h"
#include "daemon/actor/reply.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::rpc {

// Carries control messages to other daemons. gRPC in the product; a simulation in tests.
class Network {
 public:
  virtual ~Network() = default;

  // Answers within `timeout`. After UNAVAILABLE or DEADLINE_EXCEEDED the peer may or may not have
  // acted. Thread-safe.
  virtual void Call(const std::string& address, wire::Request request, absl::Duration timeout,
                    Reply<wire::Response> reply) = 0;
};

}  // namespace rdmad::rpc
