#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/engine/rail_setup.h"
#include "daemon/engine/read_engine.h"
#include "daemon/metrics/events.h"
#include "daemon/pull/attempt.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/receiver.h"
#include "daemon/pull/remote_stream.h"

namespace rdmad::pull {

// Reads pieces from a holder or a relay over the rails of one route. It opens a stream, and hands
// the offers to an engine. When the engine ends, it decides what was at fault, if anything.
class PeerAttempt final : public Attempt {
 public:
  struct Spec {
    metrics::Sync sync;
    wire::Process source;
    std::string address;
    std::string transport;
    std::vector<fabric::RailUse> rails;
    wire::Read::Open open;  // Names the source's parts or copy, and the base version for deltas.
    engine::PieceTableRef table;
    memory::BufferRef buffer;
    std::vector<engine::StagedPiece*> pieces;
    std::function<void(const Finding&)> on_host_staging;
    std::function<void(wire::Offers::Wait)> on_wait;  // Whenever a relay says that it is waiting.
  };

  PeerAttempt(const Dependencies& deps, Receiver& receiver, Spec spec, Reply<Outcome> done);
  ~PeerAttempt() override;

  void Stop() override;
  void Hurry() override;
  std::string DescribeTrouble() const override;

 private:
  engine::RailNeeds FindNeeds() const;
  uint32_t MostDeltaPercent(const std::vector<fabric::RailUse>& rails) const;
  void Start(const engine::RailSetup& setup);
  void StartEngine(std::vector<engine::ReadEngine::Rail> rails, bool lands);
  std::set<size_t> ListWindows(bool lands) const;
  void OpenWindows(const std::set<size_t>& wanted);
  void AskForMore();
  void OnAnswer(absl::StatusOr<RemoteStream::Answer> answer);
  void AskThrottle();
  void TellProgressLater();
  void CountProgress();
  void OnEngineDone(engine::ReadEngine::Report report);
  void Judge(std::map<size_t, engine::ReadEngine::Reject> by_rail);
  void DistrustGpuDirect(size_t rail) const;
  void BlameObstacles(const wire::Offers& news);
  void OnDamage(const wire::Offers& news);
  void Blame(size_t rail, const absl::Status& cause);
  void Fail(Outcome::Kind kind, const absl::Status& why);
  void Record();
  void Finish();
  void OnError(const absl::Status& error) override { Fail(Outcome::Kind::kFailed, error); }

  const Dependencies& deps_;
  Receiver& receiver_;
  Spec spec_;  // After Start, `rails` has only the rails in use.
  Reply<Outcome> done_;
  Outcome outcome_;

  std::optional<engine::Registrar> registrar_;
  std::optional<RemoteStream> stream_;
  std::shared_ptr<engine::ReadEngine> engine_;
  std::optional<Activity> reading_;  // Owns the calls for more offers. Reset to cancel them.

  absl::Time started_;
  bool is_open_ = false;
  bool declined_ = false;
  bool takes_deltas_ = false;
  bool has_deltas_ = false;
  uint64_t unthrottled_bytes_ = 0;  // Offered, and yet to be let through by --rate-limit.
  bool asking_throttle_ = false;
  std::vector<uint64_t> counted_bytes_;  // By rail.
  Timer progress_;
  Timer hurry_;
};

}  // namespace rdmad::pull
