#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "common/host_port.h"
#include "daemon/actor/reply.h"

namespace rdmad::rpc {

// A connection to one member of etcd, for serialised messages. A member without a leader refuses
// calls, and ends its watch. Destroying this ends the watch too; calls run to their timeouts.
class EtcdConnection {
 public:
  virtual ~EtcdConnection() = default;

  virtual void Call(const std::string& method, const std::string& request, absl::Duration timeout,
                    Reply<std::string> reply) = 0;

  // Starts the connection's one watch, and answers with its first message.
  virtual void Watch(const std::string& request, Reply<std::string> reply) = 0;

  // Answers with the watch's next message. Only after the one before has come.
  virtual void Next(Reply<std::string> reply) = 0;
};

// Must outlive its connections. Destroying it waits for their calls.
class EtcdClient {
 public:
  virtual ~EtcdClient() = default;

  // Does not block. The first call connects.
  virtual std::unique_ptr<EtcdConnection> Connect(const HostPort& member) = 0;
};

}  // namespace rdmad::rpc
