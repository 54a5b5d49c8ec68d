#pragma once

// Trainers fork, for data loaders above all. A child that kept our sockets would keep its parent's
// session alive after the parent died, and one that ran our destructors would wait for threads
// that it does not have.

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace rdmad::internal {

// A Unix socket that every later child closes, for as long as the descriptor still is that socket.
absl::StatusOr<UniqueFd> NewUninheritedSocket(int type);

// An error in a child of a process that had connected: gRPC's state does not survive a fork.
absl::Status CheckNotForked();

// As make_shared, but a forked child abandons the object instead of destroying it.
template <typename T, typename... Args>
std::shared_ptr<T> MakeSharedForThisProcess(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [](T* object) {
            if (CheckNotForked().ok()) delete object;
          }};
}

}  // namespace rdmad::internal
