#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/unique_fd.h"

namespace rdmad {

// Runs vendor code in a child process, to learn whether it aborts or hangs, and what it prints.
//
// Make these before the process has a second thread or an open NIC. Forking later can deadlock,
// and makes the EFA provider abort.
class ChildTrial {
 public:
  struct Outcome {
    absl::Status ending;  // OK if `body` returned.
    std::string errors;   // Its standard error.
  };

  explicit ChildTrial(absl::FunctionRef<void()> body);
  ChildTrial(const ChildTrial&) = delete;
  ChildTrial& operator=(const ChildTrial&) = delete;
  ~ChildTrial();

  // Thread-safe. Blocks, the first time, for up to 15 s.
  const Outcome& Wait();

 private:
  absl::Status Reap();

  const UniqueFd errors_;
  pid_t child_ = -1;
  std::once_flag waited_;
  Outcome outcome_;
};

}  // namespace rdmad
