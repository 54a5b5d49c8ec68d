#pragma once

// Lets a language binding interrupt a waiting thread, as for Ctrl-C, and receive its warnings.

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace rdmad::process {

// Short enough for Ctrl-C to feel immediate.
inline constexpr absl::Duration kInterruptionInterval = absl::Milliseconds(50);

// While a scope exists, waits on its thread call `should_stop` every kInterruptionInterval, with no
// lock held. Copies are never interrupted (WHOLE).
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

// Returns CANCELLED if this thread should stop waiting.
absl::Status CheckNotInterrupted();

// Reports why a wait may be long, to this thread's scope or else on standard error. The caller must
// hold no lock.
void Warn(absl::string_view message);

}  // namespace rdmad::process
