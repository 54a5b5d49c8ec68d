#include "client/session/release_queue.h"

#include <utility>

#include "client/process/interruption.h"
#include "client/session/patience.h"
#include "common/thread_pool.h"

namespace rdmad::session {

ReleaseQueue::ReleaseQueue(RpcChannel& channel)
    : channel_(channel), sender_(StartThread("rdmad-release", [this] { SendWhenDue(); })) {}

ReleaseQueue::~ReleaseQueue() {
  MutexLock lock(mutex_);
  stopping_ = true;
  lock.Unlock();
  changed_.NotifyAll();
  sender_.join();
}

void ReleaseQueue::Send(v1::ReleaseRequest request) {
  const MutexLock lock(mutex_);
  unconfirmed_.push_back(std::move(request));
  if (state_ != State::kSending) return SendAll(/*interruptible=*/false);
  changed_.WaitFor(mutex_, kAnswerGrace, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return state_ == State::kIdle;
  });
}

void ReleaseQueue::Post(v1::ReleaseRequest request) {
  const MutexLock lock(mutex_);
  unconfirmed_.push_back(std::move(request));
  if (state_ == State::kIdle) state_ = State::kDue;
  changed_.NotifyAll();
}

void ReleaseQueue::SendAll(bool interruptible) {
  state_ = State::kSending;
  absl::Status sent;
  while (sent.ok() && !unconfirmed_.empty()) {
    const v1::ReleaseRequest request = unconfirmed_.front();
    v1::ReleaseResponse response;
    mutex_.Unlock();
    sent = channel_.Call(request, response, kAnswerGrace, interruptible);
    mutex_.Lock();
    if (sent.ok()) unconfirmed_.pop_front();
  }
  state_ = absl::IsDeadlineExceeded(sent) ? State::kDue : State::kIdle;
  changed_.NotifyAll();
}

void ReleaseQueue::SendWhenDue() {
  const auto is_stopping = [this] {
    const MutexLock lock(mutex_);
    return stopping_;
  };
  const auto ignore_warning = [](absl::string_view) {};
  const process::InterruptionScope scope(is_stopping, ignore_warning);
  const MutexLock lock(mutex_);
  while (true) {
    changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return stopping_ || state_ == State::kDue;
    });
    if (stopping_) return;
    SendAll(/*interruptible=*/true);
  }
}

}  // namespace rdmad::session
