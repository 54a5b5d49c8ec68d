#include "client/interruption.h"

#include <utility>

namespace rdmad::internal {
namespace {

thread_local const InterruptionScope* innermost = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(absl::FunctionRef<bool()> should_stop)
    : should_stop_(should_stop), outer_(std::exchange(innermost, this)) {}

InterruptionScope::~InterruptionScope() { innermost = outer_; }

absl::Status CheckNotInterrupted() {
  if (innermost == nullptr || !innermost->should_stop_()) return absl::OkStatus();
  return absl::CancelledError("the wait was interrupted");
}

}  // namespace rdmad::internal
