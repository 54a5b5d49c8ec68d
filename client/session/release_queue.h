#pragma once

#include <cstdint>
#include <deque>
#include <thread>

#include "client/session/rpc_channel.h"
#include "common/mutex.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// Sends Release calls, which report installs and end loans. Calls go one at a time, so that the
// daemon gets them in order, and an unconfirmed call is sent again. Thread-safe.
class ReleaseQueue {
 public:
  explicit ReleaseQueue(RpcChannel& channel);

  // Drops unsent requests, because the end of the session releases everything.
  ~ReleaseQueue();

  // Queues the request and waits for the daemon to confirm it. If the daemon is stalled, waits only
  // for one call's timeout.
  void Send(v1::ReleaseRequest request);

  // Queues the request for the background thread. Never waits for the daemon.
  void Post(v1::ReleaseRequest request);

 private:
  enum class State : uint8_t {
    kIdle,     // Nothing is queued, or a failed call will be retried with the next request.
    kDue,      // The background thread should start sending.
    kSending,  // A thread is sending, and will also send what is added meanwhile.
  };

  // Releases `mutex_` during each call.
  void SendAll(bool interruptible) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendWhenDue();

  RpcChannel& channel_;
  Mutex mutex_;
  CondVar changed_;
  std::deque<v1::ReleaseRequest> unconfirmed_ ABSL_GUARDED_BY(mutex_);
  State state_ ABSL_GUARDED_BY(mutex_) = State::kIdle;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sender_;  // Last, because it uses all of the above.
};

}  // namespace rdmad::session
