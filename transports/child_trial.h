#pragma once

#include <sys/types.h>

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "common/unique_fd.h"

namespace rdmad {

// Runs vendor code in a child process, to learn whether it aborts or hangs, and what it prints.
//
// Create a ChildTrial before the process has a second thread or an open NIC. Forking later can
// deadlock, and makes the EFA provider abort.
class ChildTrial {
 public:
  struct Outcome {
    absl::Status ending;  // OK if `body` returned.
    std::string errors;   // What the child wrote to standard error.
  };

  explicit ChildTrial(absl::FunctionRef<void()> body);
  ChildTrial(const ChildTrial&) = delete;
  ChildTrial& operator=(const ChildTrial&) = delete;
  ~ChildTrial();

  // Blocks until the child has ended, or has run for `patience`. A slow child is left running, and
  // `ending` is DEADLINE_EXCEEDED until it ends. Thread-safe.
  Outcome Wait(absl::Duration patience = absl::Seconds(15));

 private:
  absl::Status Reap(absl::Duration patience) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const UniqueFd errors_;
  const absl::Time start_ = MonotonicNow();
  Mutex mutex_;
  pid_t child_ ABSL_GUARDED_BY(mutex_) = -1;  // -1 once the child has ended.
  Outcome outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad
