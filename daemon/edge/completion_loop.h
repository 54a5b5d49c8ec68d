#pragma once

#include <grpcpp/completion_queue.h>

#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "common/mutex.h"

namespace rdmad::edge {

// What to do when an asynchronous gRPC operation ends.
using Completion = absl::AnyInvocable<void(bool ok) &&>;

inline void* NewTag(Completion completion) { return new Completion(std::move(completion)); }

// Runs each tag once, until the queue has been shut down and is empty.
inline void RunCompletions(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
    std::move (*completion)(ok);
  }
}

// Guards a completion queue. Nothing may be added to a queue that has been shut down, yet answers
// come from any thread at any time.
class Gate {
 public:
  void IfOpen(absl::FunctionRef<void()> action) {
    const MutexLock lock(mutex_);
    if (open_) action();
  }
  void Close() {
    const MutexLock lock(mutex_);
    open_ = false;
  }

 private:
  Mutex mutex_;
  bool open_ ABSL_GUARDED_BY(mutex_) = true;
};

// Far above any catalog page or batch. Documents, which have no such bound, go in chunks.
inline constexpr int kMaxPeerMessageBytes = 64 * 1024 * 1024;

}  // namespace rdmad::edge
