#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/long_poll.h"
#include "daemon/catalog/view.h"
#include "daemon/push/dependencies.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::push {

// One push's side of pooling the maxima of FP8 blocks that ranks share.
//
// Each tensor has a *hub*, which is the node of a rank chosen by a hash of the tensor's name. So
// all ranks find the same hub without communicating, and the work is spread over the trainer's own
// nodes.
class MaximaExchange final : public Activity {
 public:
  // `caller` says whose push this is. The exchange fails unless it is done within `timeout`.
  MaximaExchange(const Dependencies& deps, wire::PoolMaxima caller, int world_size,
                 absl::Duration timeout, catalog::ModelView view);

  // From the client.
  absl::Status Share(const v1::CutBoxes& boxes);
  void Wait(uint32_t batch, absl::Duration wait, Reply<v1::WaitMaximaResponse> reply);

  void OnViewChanged(const catalog::ModelView& view);

  // Stops, and gives the client this error from now on.
  void Fail(const absl::Status& error);

 private:
  // The boxes of one batch that go to one hub.
  struct Portion {
    int hub_rank = 0;
    std::string boxes;  // A v1::CutBoxes.
    size_t count = 0;   // How many maxima the boxes have.
    std::optional<wire::Process> hub;
    std::optional<std::vector<uint32_t>> answer;
    std::string lacking;  // What the hub last said it was waiting for.
    Timer retry;
  };

  struct Batch {
    std::map<int, Portion> portions;  // By hub's rank.
    // For each box: its hub's rank, and its number of maxima.
    std::vector<std::pair<int, size_t>> order;
  };

  void Route();
  void Ask(Portion& portion);
  void OnAnswer(Portion& portion, const absl::StatusOr<wire::Response>& response);
  void OnDeadline();
  static bool IsAnswered(const Batch& batch);
  v1::WaitMaximaResponse DescribeAwaited() const;

  const Dependencies& deps_;
  const wire::PoolMaxima caller_;
  const int hubs_;
  const absl::Duration timeout_;
  const absl::Time deadline_;
  const Timer deadline_timer_;
  catalog::ModelView view_;
  std::deque<Batch> batches_;  // A deque, so that references to batches stay valid.
  uint64_t size_bytes_ = 0;
  absl::Status failure_;
  LongPoll<v1::WaitMaximaResponse> waiter_;
  uint32_t awaited_ = 0;  // The batch that `waiter_` asked for.
};

}  // namespace rdmad::push
