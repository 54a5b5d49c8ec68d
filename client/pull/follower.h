#pragma once

#include <memory>
#include <string>

#include "client/pull/staged_pull.h"
#include "client/session/client_state.h"

namespace rdmad::pull {

// The implementation of Subscription. It subscribes again after the daemon restarts.
class Follower {
 public:
  static absl::StatusOr<std::unique_ptr<Follower>> Begin(
      std::shared_ptr<session::ClientState> client, const std::string& model, Wants wants,
      const SubscribeOptions& options);

  // Returns the next staged version, or null if there is none within `wait`.
  absl::StatusOr<std::unique_ptr<StagedPull>> Next(absl::Duration wait);

  // Returns the error to report when Next found nothing within `waited`.
  absl::Status TimedOut(absl::Duration waited) const;

 private:
  Follower(std::shared_ptr<session::ClientState> client,
           std::shared_ptr<session::ModelHistory> model, Wants wants, absl::Duration timeout);
  absl::Status EnsureSubscribed(absl::Duration wait);
  void PassOn(const std::string& warning);
  absl::Status AskForOffer(absl::Duration wait);

  const std::shared_ptr<session::ClientState> client_;
  const std::shared_ptr<session::ModelHistory> model_;
  const std::shared_ptr<const Wants> wants_;
  const absl::Duration timeout_;
  v1::SubscribeRequest request_;
  std::unique_ptr<session::Loan> subscription_;

  // Kept if a wait is interrupted, because the rest of the group will install this version.
  std::unique_ptr<StagedPull> offer_;

  std::string waiting_for_;
  bool warned_ = false;  // Whether the current wait for a new run has been reported.
};

}  // namespace rdmad::pull
