#pragma once

#include <google/protobuf/message.h>

#include <atomic>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/unique_fd.h"

namespace rdmad::internal {

// Blocking calls to rdmad.v1.Daemon over one connected socket. This is the only part of the client
// that knows gRPC. Thread-safe.
class RpcChannel {
 public:
  explicit RpcChannel(UniqueFd socket);
  ~RpcChannel();

  // The request's type names the method: a StageRequest goes to Stage. A call that is
  // `interruptible` may also end with CANCELLED; see interruption.h.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& response,
                    absl::Duration timeout, bool interruptible);

  // True once the connection has been lost. It is never made again.
  bool broken() const { return broken_; }

 private:
  struct Stub;

  const std::unique_ptr<Stub> stub_;
  std::atomic<bool> broken_ = false;
};

}  // namespace rdmad::internal
