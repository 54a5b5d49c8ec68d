#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"

namespace rdmad::inline actor {

enum class OnFailure : uint8_t {
  // Fail the parent too. For an actor that tracks which memory is on loan, since a restarted actor
  // would reuse that memory (PINNED).
  kEscalate,
  // Restart the actor. If it exceeds the restart budget, fail the parent.
  kRestart,
  // Restart the actor. If it exceeds the restart budget, pause first: one bad NIC or peer must not
  // stop the node (ALONE).
  kKeepRestarting,
};

// Owns an actor's children, and applies a failure policy to each.
class Supervisor : public Activity {
 public:
  using Factory = std::function<std::unique_ptr<Actor>()>;

  struct ChildReport {
    std::string name;
    bool running = false;
    uint64_t restarts = 0;
    absl::Status last_failure;
  };

  // The restart budget: kMaxRestarts of one child within kRestartWindow.
  static constexpr size_t kMaxRestarts = 5;
  static constexpr absl::Duration kRestartWindow = absl::Minutes(1);

  // Takes the mailbox of the parent, which is the actor that owns this supervisor.
  using Activity::Activity;

  // Replaces any child of the same name.
  void Start(const std::shared_ptr<Mailbox>& child, OnFailure policy, Factory factory);
  void Stop(const std::string& name) { children_.erase(name); }

  std::vector<ChildReport> Report() const;

 private:
  struct Child : Activity {
    using Activity::Activity;
    ~Child() override { address->Detach(); }

    std::shared_ptr<Mailbox> address;
    OnFailure policy = OnFailure::kEscalate;
    Factory factory;
    std::unique_ptr<Actor> actor;
    std::deque<absl::Time> recent_failures;
    uint64_t restarts = 0;
    absl::Status last_failure;
    Timer pause;
  };

  void Spawn(Child& child);
  void OnChildFailed(Child& child, const absl::Status& cause);

  std::map<std::string, std::unique_ptr<Child>> children_;
};

}  // namespace rdmad::inline actor
