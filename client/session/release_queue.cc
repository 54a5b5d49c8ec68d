#include "client/session/release_queue.h"

#include <utility>

#include "client/process/interruption.h"
#include "client/session/patience.h"
#include "common/thread_pool.h"

namespace rdmad::session {

ReleaseQueue::ReleaseQueue(RpcChannel& channel)
    : channel_(channel), sender_(StartThread("rdmad-release", [this] { SendWhenDue(); })) {}

ReleaseQueue::~ReleaseQueue() {
  Lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  changed_.notify_all();
  sender_.join();
}

void ReleaseQueue::Send(v1::ReleaseRequest request) {
  Lock lock(mutex_);
  unconfirmed_.push_back(std::move(request));
  if (state_ != State::kSending) return SendAll(lock, /*interruptible=*/false);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(kAnswerGrace),
                    [this] { return state_ == State::kIdle; });
}

void ReleaseQueue::Post(v1::ReleaseRequest request) {
  const std::scoped_lock lock(mutex_);
  unconfirmed_.push_back(std::move(request));
  if (state_ == State::kIdle) state_ = State::kDue;
  changed_.notify_all();
}

void ReleaseQueue::SendAll(Lock& lock, bool interruptible) {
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

void ReleaseQueue::SendWhenDue() {
  const auto is_stopping = [this] {
    const std::scoped_lock lock(mutex_);
    return stopping_;
  };
  const auto ignore_warning = [](absl::string_view) {};
  const process::InterruptionScope scope(is_stopping, ignore_warning);
  Lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || state_ == State::kDue; });
    if (stopping_) return;
    SendAll(lock, /*interruptible=*/true);
  }
}

}  // namespace rdmad::session
