#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/fabric/rail.h"
#include "daemon/pull/attempt.h"
#include "daemon/pull/receiver.h"
#include "daemon/pull/source.h"

namespace rdmad::pull {

// Reads some pieces from one source. This is the retry loop of a transfer: find the best current
// route, make an attempt, keep what has arrived, and choose the next step from the kind of outcome.
class SourceRead final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    std::shared_ptr<const wire::Version> base;  // The base version for deltas, or null.
    PieceSource source;
    uint64_t lease = 0;   // With a holder, if this node has one.
    uint64_t ticket = 0;  // For a relay.
    // The holder. A relay is refused if the holder has a better transport.
    std::optional<wire::Process> rival;
    engine::PieceTableRef table;
    memory::BufferRef buffer;
    std::vector<engine::StagedPiece*> pieces;  // In the order of their addresses.

    std::function<void(const std::string& address, bool is_store)> on_route;
    std::function<void(const v1::Route&, const std::vector<engine::StagedPiece*>&)> on_arrived;
    std::function<void(const Finding&)> on_host_staging;
    std::function<void(wire::Offers::Wait)> on_wait;
  };

  // `done` gets an error if pieces are left. No read is under way by then (PINNED).
  SourceRead(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done);

  // As for an Attempt.
  void Stop();
  void Hurry();

  const PieceSource& source() const { return spec_.source; }

  // What is holding it up, in parentheses for appending to a sentence, or empty.
  std::string DescribeTrouble() const;

 private:
  void FindRoute();
  void VetRoute(fabric::Route route);
  void StartAttempt(fabric::Route route);
  wire::Read::Open NameSubject(const std::vector<engine::StagedPiece*>& pieces) const;
  void OnOutcome(const fabric::Route& route, const Outcome& outcome);
  void OnError(const absl::Status& error) override;
  void Retry(const absl::Status& error);
  void Finish(const absl::Status& result);

  const Dependencies& deps_;
  Spec spec_;  // `pieces` shrinks to those still missing after each attempt.
  Receiver& receiver_;
  Reply<void> done_;

  std::unique_ptr<Attempt> attempt_;
  bool reads_store_ = false;
  absl::Status trouble_;  // What ended the last attempt.
  int fruitless_attempts_ = 0;
  size_t rails_dropped_ = 0;
  bool stopped_ = false;
  Timer pause_;
};

}  // namespace rdmad::pull
