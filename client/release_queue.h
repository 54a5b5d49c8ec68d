#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "client/interruption.h"
#include "client/patience.h"
#include "client/rpc_channel.h"
#include "common/thread_pool.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::internal {

// Tells the daemon of installs and of the ends of loans, one call at a time, so that it hears of
// them in order. What it does not confirm is sent again. Thread-safe.
class ReleaseQueue {
 public:
  explicit ReleaseQueue(RpcChannel& channel)
      : channel_(channel), sender_(StartThread("rdmad-release", [this] { SendWhenDue(); })) {}

  // Drops what is left, since the session's end says as much.
  ~ReleaseQueue() {
    Lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    changed_.notify_all();
    sender_.join();
  }

  // Waits for the daemon to confirm it, but for a stalled one only as long as one call would.
  void Send(v1::ReleaseRequest request) {
    Lock lock(mutex_);
    unconfirmed_.push_back(std::move(request));
    if (state_ != State::kSending) return SendAll(lock, /*interruptible=*/false);
    changed_.wait_for(lock, absl::ToChronoNanoseconds(kAnswerGrace),
                      [this] { return state_ == State::kIdle; });
  }

  // Never waits for the daemon.
  void Post(v1::ReleaseRequest request) {
    const std::scoped_lock lock(mutex_);
    unconfirmed_.push_back(std::move(request));
    if (state_ == State::kIdle) state_ = State::kDue;
    changed_.notify_all();
  }

 private:
  enum class State : uint8_t {
    kIdle,     // All is confirmed, or was refused and waits for the next request.
    kDue,      // The queue's own thread is to send.
    kSending,  // Some thread does, and will also send what is added meanwhile.
  };
  using Lock = std::unique_lock<std::mutex>;

  // Lets go of `lock` during each call.
  void SendAll(Lock& lock, bool interruptible) {
    state_ = State::kSending;
    absl::Status sent;
    while (sent.ok() && !unconfirmed_.empty()) {
      const v1::ReleaseRequest request = unconfirmed_.front();
      v1::ReleaseResponse response;
      lock.unlock();
      sent = channel_.Call(request, response, kAnswerGrace, interruptible);
      lock.lock();
      if (sent.ok()) unconfirmed_.pop_front();
    }
    state_ = absl::IsDeadlineExceeded(sent) ? State::kDue : State::kIdle;
    changed_.notify_all();
  }

  void SendWhenDue() {
    const auto is_stopping = [this] {
      const std::scoped_lock lock(mutex_);
      return stopping_;
    };
    const auto ignore_warning = [](absl::string_view) {};
    const InterruptionScope scope(is_stopping, ignore_warning);
    Lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return stopping_ || state_ == State::kDue; });
      if (stopping_) return;
      SendAll(lock, /*interruptible=*/true);
    }
  }

  RpcChannel& channel_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<v1::ReleaseRequest> unconfirmed_;
  State state_ = State::kIdle;
  bool stopping_ = false;
  std::thread sender_;  // Last, because it uses all of the above.
};

}  // namespace rdmad::internal
