#pragma once

// How a language binding gets a thread out of a wait, as for Ctrl-C.

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace rdmad::internal {

inline constexpr absl::Duration kInterruptionInterval = absl::Milliseconds(50);

// While this lives, a wait on this thread asks `should_stop` at that interval, with no lock held.
// Copies are never interrupted (WHOLE).
class InterruptionScope {
 public:
  explicit InterruptionScope(absl::FunctionRef<bool()> should_stop);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

 private:
  friend absl::Status CheckNotInterrupted();

  const absl::FunctionRef<bool()> should_stop_;
  const InterruptionScope* const outer_;
};

// CANCELLED if this thread should stop waiting.
absl::Status CheckNotInterrupted();

}  // namespace rdmad::internal
