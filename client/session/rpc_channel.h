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

// Blocking calls to rdmad.v1.Daemon over one connected socket, so that all of them reach the same
// daemon process. Thread-safe.
//
// The channel speaks gRPC without the gRPC library, whose global state a forked child could not
// use.
class RpcChannel : private process::ProcessBound {
 public:
  explicit RpcChannel(UniqueFd socket);

  // The request's type selects the method: a StageRequest goes to Stage. An `interruptible` call
  // may also return CANCELLED; see interruption.h. A call that is interrupted or times out is
  // cancelled at the daemon too.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& response,
                    absl::Duration timeout, bool interruptible);

  // True once the connection has been lost. The channel never reconnects.
  bool broken() const { return broken_ || http2_.closed(); }

 private:
  // Returns OK once the stream has ended, whether or not the call succeeded.
  absl::Status Exchange(Http2Stream& stream, absl::Duration timeout, bool interruptible);
  absl::Status Break(absl::string_view cause);

  const std::string name_;  // A random ID, by which the daemon recognises this channel's calls.
  Http2Client http2_;
  std::atomic<bool> broken_ = false;
};

}  // namespace rdmad::session
