#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "common/host_port.h"
#include "daemon/actor/reply.h"

namespace rdmad::rpc {

// One watch of etcd. Destroying this ends it.
class EtcdWatch {
 public:
  virtual ~EtcdWatch() = default;

  // Answers with the next message. Call it only after the previous message has arrived.
  virtual void Next(Reply<std::string> reply) = 0;
};

// A connection to one member of etcd, which carries serialised messages. A member without a leader
// refuses calls, and ends its watches. Destroying the connection does not cancel its calls, which
// run until they finish or time out.
class EtcdConnection {
 public:
  virtual ~EtcdConnection() = default;

  virtual void Call(const std::string& method, const std::string& request, absl::Duration timeout,
                    Reply<std::string> reply) = 0;

  // Starts a watch, and answers with its first message. The watch must not outlive this.
  virtual std::unique_ptr<EtcdWatch> Watch(const std::string& request,
                                           Reply<std::string> reply) = 0;
};

// Must outlive its connections. Destroying it waits for their calls.
class EtcdClient {
 public:
  virtual ~EtcdClient() = default;

  // Does not block. The first call connects.
  virtual std::unique_ptr<EtcdConnection> Connect(const HostPort& member) = 0;
};

}  // namespace rdmad::rpc
