#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "daemon/actor/actor.h"
#include "daemon/archive/claim_file.h"
#include "daemon/archive/dependencies.h"
#include "daemon/catalog/view.h"

namespace rdmad::archive {

// Keeps two clusters with the same --cluster from using one store. A cluster takes over an earlier
// cluster's folder only if none of the earlier cluster's daemons is alive, as after a restart.
class StoreClaim final : public Activity {
 public:
  enum class State : uint8_t {
    kUnknown,  // Not checked yet, or waiting to see whether a rival's claim is alive.
    kOurs,
    kTaken,
  };

  // `on_change` is called when the state may have changed.
  StoreClaim(const Dependencies& deps, std::function<void()> on_change);

  void OnMembersChanged(const catalog::MembersRef& members);

  // Only in kOurs may this node restore from the store, or change it.
  State state() const;
  const absl::Status& why_not() const { return why_not_; }

 private:
  Claimant Self() const;
  void Step();
  void Renew();
  void Ask();
  void OnAsked(absl::Time began, absl::StatusOr<ClaimResult> result);
  void Become(State state, absl::Status why_not, absl::Duration next_step);

  const Dependencies& deps_;
  const std::function<void()> on_change_;
  catalog::MembersRef members_ = std::make_shared<catalog::Members>();
  State state_ = State::kUnknown;
  absl::Status why_not_;
  std::shared_ptr<ClaimFile> file_;
  absl::Time valid_until_ = absl::InfinitePast();
  std::map<uint64_t, absl::Time> rivals_touched_;  // By incarnation, as of the last look.

  // A daemon of another catalog that was seen renewing its claim. This cluster must not take over
  // that cluster's versions, even after that daemon has stopped.
  std::optional<wire::Process> owner_;

  bool stepping_ = false;
  Timer next_step_;
};

}  // namespace rdmad::archive
