#include "client/pull/follower.h"

#include <algorithm>
#include <utility>

#include "client/process/interruption.h"
#include "common/clock.h"
#include "common/text.h"

namespace rdmad::pull {

Follower::Follower(std::shared_ptr<session::ClientState> client,
                   std::shared_ptr<session::ModelHistory> model, Wants wants,
                   absl::Duration timeout)
    : client_(std::move(client)),
      model_(std::move(model)),
      wants_(std::make_shared<Wants>(std::move(wants))),
      timeout_(timeout) {}

absl::StatusOr<std::unique_ptr<Follower>> Follower::Begin(
    std::shared_ptr<session::ClientState> client, const std::string& model, Wants wants,
    const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<session::ModelHistory> history, client->HistoryOf(model));
  std::unique_ptr<Follower> follower(
      new Follower(std::move(client), std::move(history), std::move(wants), options.timeout));
  v1::SubscribeRequest& request = follower->request_;
  *request.mutable_name() = follower->model_->name();
  RDMAD_ASSIGN_OR_RETURN(const std::optional<std::string> run, session::ChooseRun(options.run));
  if (run) request.set_run(*run);
  RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("group name", options.group));
  if (options.size < 1)
    return InvalidArgument("the group's size is %d; give 1 or more", options.size);
  request.set_group(options.group);
  request.set_rank(options.rank);
  request.set_size(options.size);
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  RDMAD_RETURN_IF_ERROR(follower->EnsureSubscribed(options.timeout));
  return follower;
}

absl::StatusOr<std::unique_ptr<StagedPull>> Follower::Next(absl::Duration wait) {
  const absl::Time deadline = MonotonicNow() + wait;
  while (offer_ == nullptr) {
    RDMAD_RETURN_IF_ERROR(EnsureSubscribed(deadline - MonotonicNow()));
    absl::Status asked = AskForOffer(std::min(session::kLongestPoll, deadline - MonotonicNow()));
    const bool is_late = MonotonicNow() >= deadline;
    if (!asked.ok() && (is_late || !subscription_->connection()->lost())) return asked;
    if (offer_ == nullptr && is_late) return nullptr;
  }
  absl::Status taken = offer_->Wait();
  if (taken.ok()) return std::move(offer_);
  if (!absl::IsCancelled(taken)) offer_.reset();
  return taken;
}

absl::Status Follower::TimedOut(absl::Duration waited) const {
  return DeadlineExceeded("no new version of model %s within %s: %s",
                          Quote(request_.name().model()), FormatSeconds(waited), waiting_for_);
}

absl::Status Follower::EnsureSubscribed(absl::Duration wait) {
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<session::Connection> connection,
                         client_->LiveConnection(wait));
  if (subscription_ != nullptr && subscription_->connection() == connection)
    return absl::OkStatus();
  subscription_.reset();
  *request_.mutable_history() = model_->AsReader();
  RDMAD_ASSIGN_OR_RETURN(const auto response, wants_->Ask<v1::SubscribeResponse>(
                                                  *connection, request_, session::kAnswerGrace));
  subscription_ = std::make_unique<session::Loan>(std::move(connection), response.subscription());
  PassOn(response.warning());
  return absl::OkStatus();
}

void Follower::PassOn(const std::string& warning) {
  if (!std::exchange(warned_, !warning.empty()) && warned_) process::Warn(warning);
}

absl::Status Follower::AskForOffer(absl::Duration wait) {
  const std::shared_ptr<session::Connection>& connection = subscription_->connection();
  v1::NextUpdateRequest request;
  request.set_session(connection->session());
  request.set_subscription(subscription_->id());
  request.set_wait_seconds(absl::ToDoubleSeconds(wait));
  RDMAD_ASSIGN_OR_RETURN(const auto response,
                         connection->CallInterruptibly<v1::NextUpdateResponse>(request, wait));
  if (response.has_failure()) return session::ToStatus(response.failure());
  waiting_for_ = response.pending();
  PassOn(response.warning());
  if (response.has_pending()) RDMAD_RETURN_IF_ERROR(process::CheckNotInterrupted());
  if (response.has_stage()) {
    offer_ = std::make_unique<StagedPull>(connection, model_, response.stage(), wants_,
                                          PullOptions{.timeout = timeout_});
  }
  return absl::OkStatus();
}

}  // namespace rdmad::pull
