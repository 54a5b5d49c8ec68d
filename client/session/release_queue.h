#pragma once

#include <cstdint>
#include <deque>
#include <thread>

#include "client/session/rpc_channel.h"
#include "common/mutex.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// Tells the daemon of installs and of the ends of loans, one call at a time, so that it hears of
// them in order. What it does not confirm is sent again. Thread-safe.
class ReleaseQueue {
 public:
  explicit ReleaseQueue(RpcChannel& channel);

  // Drops what is left, since the session's end says as much.
  ~ReleaseQueue();

  // Waits for the daemon to confirm it, but for a stalled one only as long as one call would.
  void Send(v1::ReleaseRequest request);

  // Never waits for the daemon.
  void Post(v1::ReleaseRequest request);

 private:
  enum class State : uint8_t {
    kIdle,     // All is confirmed, or was refused and waits for the next request.
    kDue,      // The queue's own thread is to send.
    kSending,  // Some thread does, and will also send what is added meanwhile.
  };

  // Lets go of `mutex_` during each call.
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
