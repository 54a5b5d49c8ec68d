#pragma once

#include <grpcpp/completion_queue.h>

#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"

namespace rdmad {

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

// Far above any catalog page or batch. Documents, which have no such bound, go in chunks.
inline constexpr int kMaxPeerMessageBytes = 64 * 1024 * 1024;

}  // namespace rdmad
