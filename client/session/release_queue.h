#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>

#include "client/session/rpc_channel.h"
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
  using Lock = std::unique_lock<std::mutex>;

  // Lets go of `lock` during each call.
  void SendAll(Lock& lock, bool interruptible);
  void SendWhenDue();

  RpcChannel& channel_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<v1::ReleaseRequest> unconfirmed_;
  State state_ = State::kIdle;
  bool stopping_ = false;
  std::thread sender_;  // Last, because it uses all of the above.
};

}  // namespace rdmad::session
