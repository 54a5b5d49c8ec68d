#pragma once

#include <google/protobuf/message.h>

#include <atomic>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/process/fork_safety.h"
#include "client/session/http2_client.h"
#include "common/unique_fd.h"

namespace rdmad::session {

// Blocking calls to rdmad.v1.Daemon over one connected socket, so all reach the same life of the
// daemon. Thread-safe.
//
// It speaks gRPC without gRPC's library, whose global state a forked child could not use.
class RpcChannel : private process::ProcessBound {
 public:
  explicit RpcChannel(UniqueFd socket);

  // The request's type names the method: a StageRequest goes to Stage. A call that is
  // `interruptible` may also end with CANCELLED; see interruption.h. The daemon is told of a call
  // that is interrupted or times out.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& response,
                    absl::Duration timeout, bool interruptible);

  // True once the connection has been lost. It is never made again.
  bool broken() const { return broken_ || http2_.closed(); }

 private:
  // OK once the stream has ended, however it did.
  absl::Status Exchange(Http2Stream& stream, absl::Duration timeout, bool interruptible);
  absl::Status Break(absl::string_view cause);

  const std::string name_;  // Random.
  Http2Client http2_;
  std::atomic<bool> broken_ = false;
};

}  // namespace rdmad::session
