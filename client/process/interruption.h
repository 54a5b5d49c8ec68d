#pragma once

// How a language binding gets a thread out of a wait, as for Ctrl-C, and how it hears of warnings.

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace rdmad::process {

inline constexpr absl::Duration kInterruptionInterval = absl::Milliseconds(50);

// While this lives, a wait on this thread asks `should_stop` at that interval, with no lock held.
// Copies are never interrupted (WHOLE).
class InterruptionScope {
 public:
  InterruptionScope(absl::FunctionRef<bool()> should_stop,
                    absl::FunctionRef<void(absl::string_view)> warn);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

 private:
  friend absl::Status CheckNotInterrupted();
  friend void Warn(absl::string_view message);

  const absl::FunctionRef<bool()> should_stop_;
  const absl::FunctionRef<void(absl::string_view)> warn_;
  const InterruptionScope* const outer_;
};

// CANCELLED if this thread should stop waiting.
absl::Status CheckNotInterrupted();

// Tells this thread's scope, or else standard error, why a wait may be long. No lock may be held.
void Warn(absl::string_view message);

}  // namespace rdmad::process
