#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "daemon/actor/runtime.h"

namespace rdmad::inline actor {

class Actor;

// An actor's queue and address. A mailbox outlives its actor, so that addresses stay valid across
// restarts. It never refuses a message: Admission bounds the calls that cause messages.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  Mailbox(Runtime& runtime, std::string name);

  Runtime& runtime() const { return runtime_; }
  const std::string& name() const { return name_; }

  // Thread-safe. The task is dropped if, when its turn comes, no actor is running.
  void Post(Task task);

  // The methods below are for the control thread. Those that change state CHECK this.

  void Attach(Actor& actor, std::function<void(const absl::Status&)> on_failure);
  void Detach();
  Actor* actor() const { return actor_; }

  // Runs `task` now, as the actor. An exception, such as bad_alloc, is that actor's failure.
  void Run(Task task);

  // Stops delivering messages to the current actor, and tells its supervisor.
  void Fail(const absl::Status& cause);

 private:
  Runtime& runtime_;
  const std::string name_;
  const LaneId lane_;
  Actor* actor_ = nullptr;
  std::function<void(const absl::Status&)> on_failure_;
};

// The address of an actor of class A, whose public methods are its messages:
//
//   memory.Send(&Memory::Allocate, request, Then<SegmentRef>(...));
template <typename A>
class ActorRef {
 public:
  ActorRef(Runtime& runtime, std::string name)
      : mailbox_(std::make_shared<Mailbox>(runtime, std::move(name))) {}

  // Thread-safe. Arguments are moved or copied into the message, and never run inline.
  template <typename Method, typename... Args>
  void Send(Method method, Args... args) const {
    mailbox_->Post([mailbox = mailbox_.get(), method, ... args = std::move(args)]() mutable {
      (static_cast<A*>(mailbox->actor())->*method)(std::move(args)...);
    });
  }

  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }

 private:
  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace rdmad::inline actor
