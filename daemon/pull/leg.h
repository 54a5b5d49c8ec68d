#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/pull/dependencies.h"
#include "daemon/pull/rail_round.h"
#include "daemon/pull/source.h"

namespace rdmad::pull {

class StoreRound;

// Brings some pieces from one source, in rounds. Each takes the route that the link offers then,
// and lasts until that route has no rail left. What has arrived is kept.
class Leg final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    std::shared_ptr<const void> plan;
    PieceSource source;
    std::shared_ptr<RemoteLease> lease;  // If null, and one is needed, the leg takes its own.
    uint64_t ticket = 0;                 // For a relay.
    std::optional<wire::Process> rival;  // A relay is not read if this is on a better transport.
    SegmentRef segment;
    std::vector<StagedPiece*> pieces;  // In the order of their addresses. Must outlive the leg.
    std::function<void(const v1::Route&, StagedPiece&, bool intact)> on_piece;
    std::function<void(const Finding&)> on_host_staging;
  };

  // `done` gets an error if pieces are left. No read is then under way (PINNED).
  Leg(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done);
  ~Leg() override;

  // Starts no more reads, and ends when those under way have.
  void Stop();

  // After Stop: fails the rails whose reads do not end soon.
  void Hurry();

  const PieceSource& source() const { return spec_.source; }
  bool reads_store() const { return store_round_ != nullptr; }
  wire::Offers::Wait wait() const { return spec_.lease ? spec_.lease->wait() : wire::Offers::NONE; }

  // What is holding it up, if anything, to follow a sentence.
  std::string DescribeTrouble() const;

 private:
  void FindRoute();
  void VetRoute(fabric::Route route);
  void StartRound(fabric::Route route);
  void TakeLease(const std::string& address);
  void OnError(const absl::Status& error) override;
  void Finish(const absl::Status& result);

  const Dependencies& deps_;
  Spec spec_;
  Receiver& receiver_;
  Reply<void> done_;
  std::unique_ptr<RailRound> rail_round_;
  std::unique_ptr<StoreRound> store_round_;
  absl::Status trouble_;  // What ended the last round.
  int fruitless_rounds_ = 0;
  bool stopped_ = false;
  Timer pause_;
};

}  // namespace rdmad::pull
