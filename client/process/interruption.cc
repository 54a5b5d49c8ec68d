#include "client/process/interruption.h"

#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/text.h"

namespace rdmad::process {
namespace {

thread_local const InterruptionScope* innermost = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(absl::FunctionRef<bool()> should_stop,
                                     absl::FunctionRef<void(absl::string_view)> warn)
    : should_stop_(should_stop), warn_(warn), outer_(std::exchange(innermost, this)) {}

InterruptionScope::~InterruptionScope() { innermost = outer_; }

absl::Status CheckNotInterrupted() {
  if (innermost == nullptr || !innermost->should_stop_()) return absl::OkStatus();
  return absl::CancelledError("the wait was interrupted");
}

void Warn(absl::string_view message) {
  if (innermost != nullptr) return innermost->warn_(message);
  absl::FPrintF(stderr, "rdmad: warning: %s\n", Printable(message));
}

}  // namespace rdmad::process
