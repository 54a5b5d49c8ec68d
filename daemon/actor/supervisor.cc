#include "daemon/actor/supervisor.h"

#include <utility>

#include "daemon/base/log.h"

namespace rdmad::inline actor {

void Supervisor::Start(const std::shared_ptr<Mailbox>& child, OnFailure policy, Factory factory) {
  std::unique_ptr<Child>& entry = children_[child->name()];
  entry = std::make_unique<Child>(mailbox());
  entry->address = child;
  entry->policy = policy;
  entry->factory = std::move(factory);
  Spawn(*entry);
}

std::vector<Supervisor::ChildReport> Supervisor::Report() const {
  std::vector<ChildReport> reports;
  reports.reserve(children_.size());
  for (const auto& [name, child] : children_) {
    reports.push_back(
        {name, child->address->actor() != nullptr, child->restarts, child->last_failure});
  }
  return reports;
}

void Supervisor::Spawn(Child& child) {
  child.actor = child.factory();
  // The failed actor is still on the stack when it reports, so it is replaced in a later turn.
  child.address->Attach(*child.actor, [this, &child](const absl::Status& cause) {
    child.Then<void>([this, &child](const absl::Status& why) { OnChildFailed(child, why); })(cause);
  });
}

void Supervisor::OnChildFailed(Child& child, const absl::Status& cause) {
  LogError("actor %s failed: %s", child.address->name(), cause.message());
  child.last_failure = cause;

  std::deque<absl::Time>& failures = child.recent_failures;
  std::erase_if(failures, [this](absl::Time when) { return Now() - when >= kRestartWindow; });
  failures.push_back(Now());
  const bool over_budget = failures.size() > kMaxRestarts;

  if (child.policy == OnFailure::kEscalate ||
      (over_budget && child.policy == OnFailure::kRestart)) {
    // The failed actor is not destroyed. It keeps its loans until the whole node stops (PINNED).
    mailbox()->Fail(WithContext(cause, "actor " + child.address->name()));
    return;
  }
  child.actor.reset();
  const auto restart = [this, &child] {
    ++child.restarts;
    Spawn(child);
  };
  if (over_budget) {
    child.pause = child.After(kRestartWindow, restart);
  } else {
    restart();
  }
}

}  // namespace rdmad::inline actor
