#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "common/status.h"
#include "daemon/actor/mailbox.h"
#include "daemon/actor/reply.h"

namespace rdmad::inline actor {

// An object that lives inside one actor: the actor itself, or one of its jobs. An activity's
// callbacks run as messages of that actor, never inline, and not at all once the activity is
// destroyed. So destroying an activity cancels it, callbacks may capture `this`, and late answers
// are harmless.
class Activity {
 public:
  explicit Activity(std::shared_ptr<Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;
  virtual ~Activity() = default;

  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }
  Runtime& runtime() const { return mailbox_->runtime(); }
  absl::Time Now() const { return runtime().Now(); }

  // Returns a reply that calls `handler(Result<T>)`.
  template <typename T>
  Reply<T> Then(typename Reply<T>::Callback handler) const {
    return Reply<T>(
        [mailbox = mailbox_, alive = Alive(),
         handler = std::move(handler)](Result<T> result) mutable {
          mailbox->Post(
              [alive, handler = std::move(handler), result = std::move(result)]() mutable {
                if (!alive.expired()) std::move(handler)(std::move(result));
              });
        },
        Alive());
  }

  // As Then, for a handler that takes the value. An error goes to OnError instead.
  template <typename T, typename Handler>
  Reply<T> IfOk(Handler handler) {
    return Then<T>([this, handler = std::move(handler)](Result<T> result) mutable {
      if (result.ok()) {
        handler(*std::move(result));
      } else {
        OnError(result.status());
      }
    });
  }

  // Returns a function that any thread may call, any number of times, to have `handler` run.
  template <typename T>
  std::function<void(T)> Callback(std::function<void(T)> handler) const {
    return [mailbox = mailbox_, alive = Alive(), handler = std::move(handler)](T value) {
      mailbox->Post([alive, handler, value = std::move(value)]() mutable {
        if (!alive.expired()) handler(std::move(value));
      });
    };
  }

  Timer At(absl::Time due, Task task) const {
    RDMAD_CHECK(runtime().OnControlThread());
    return {runtime(), runtime().StartTimer(due, [mailbox = mailbox_, alive = Alive(),
                                                  task = std::move(task)]() mutable {
              if (!alive.expired()) mailbox->Run(std::move(task));
            })};
  }
  Timer After(absl::Duration delay, Task task) const { return At(Now() + delay, std::move(task)); }

  // Runs `work` on a worker thread, and answers `reply` with its result. `work` must not touch the
  // actor's state. The answer is UNAVAILABLE if the workers' queue is full (BOUNDED).
  template <typename T, typename Function>
  void Offload(Work kind, Function work, Reply<T> reply) const {
    if (!runtime().HasRoomFor(kind)) {
      runtime().refusals().Count(Queue::kWorkers);
      return reply(Unavailable("the daemon's workers have %d jobs waiting; try again",
                               ThreadPool::kMaxWaiting));
    }
    const std::optional<Interest> interest = reply.interest();
    Task task = [work = std::move(work), reply = std::move(reply)]() mutable {
      try {
        if (!reply.abandoned()) reply(work());
      } catch (const std::exception& error) {
        reply(Internal("exception: %s", error.what()));
      }
    };
    interest ? runtime().OffloadWhile(*interest, kind, std::move(task))
             : runtime().Offload(kind, std::move(task));
  }

 protected:
  // Receives the errors of IfOk replies. By default, such an error fails the whole actor.
  virtual void OnError(const absl::Status& error) { mailbox_->Fail(error); }

  // Cancels every outstanding reply, callback and timer of this activity.
  void ForgetCallbacks() { alive_ = std::make_shared<char>(); }

 private:
  std::weak_ptr<const void> Alive() const { return alive_; }

  const std::shared_ptr<Mailbox> mailbox_;
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

// The sole owner of some state, which others reach only by message. A supervisor makes it.
class Actor : public Activity {
 public:
  template <typename A>
  explicit Actor(const ActorRef<A>& self) : Activity(self.mailbox()) {}
};

}  // namespace rdmad::inline actor
