#pragma once

#include <memory>
#include <string>

#include "client/pull/staged_pull.h"
#include "client/session/client_state.h"

namespace rdmad::pull {

// What is behind a Subscription. It subscribes again when the daemon has restarted.
class Follower {
 public:
  static absl::StatusOr<std::unique_ptr<Follower>> Begin(
      std::shared_ptr<session::ClientState> client, const std::string& model, Wants wants,
      const SubscribeOptions& options);

  // Null if there is nothing new by then.
  absl::StatusOr<std::unique_ptr<StagedPull>> Next(absl::Duration wait);

  // The error for a wait that came to nothing.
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
  std::unique_ptr<StagedPull> offer_;  // Kept through an interruption, since the group took it too.
  std::string waiting_for_;
  bool warned_ = false;  // Of the present wait for a run.
};

}  // namespace rdmad::pull
