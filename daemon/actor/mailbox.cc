#include "daemon/actor/mailbox.h"

#include <exception>

#include "common/check.h"
#include "common/status.h"

namespace rdmad::inline actor {

Mailbox::Mailbox(Runtime& runtime, std::string name)
    : runtime_(runtime), name_(std::move(name)), lane_(runtime.NewLane()) {}

void Mailbox::Post(Task task) {
  runtime_.Post(lane_, [self = shared_from_this(), task = std::move(task)]() mutable {
    self->Run(std::move(task));
  });
}

void Mailbox::Attach(Actor& actor, std::function<void(const absl::Status&)> on_failure) {
  RDMAD_CHECK(runtime_.OnControlThread());
  actor_ = &actor;
  on_failure_ = std::move(on_failure);
}

void Mailbox::Detach() {
  RDMAD_CHECK(runtime_.OnControlThread());
  actor_ = nullptr;
}

void Mailbox::Run(Task task) {
  RDMAD_CHECK(runtime_.OnControlThread());
  if (actor_ == nullptr) return;
  try {
    std::move(task)();
  } catch (const std::exception& error) {
    Fail(Internal("exception: %s", error.what()));
  }
}

void Mailbox::Fail(const absl::Status& cause) {
  RDMAD_CHECK(runtime_.OnControlThread());
  if (actor_ == nullptr) return;
  Detach();
  on_failure_(cause);
}

}  // namespace rdmad::inline actor
