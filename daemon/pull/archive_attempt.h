#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/archive/version_reader.h"
#include "daemon/pull/attempt.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/receiver.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Reads pieces from the store, first having the holders write their version there if need be.
class ArchiveAttempt final : public Attempt {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    engine::PieceTableRef table;
    SegmentRef segment;
    std::vector<engine::StagedPiece*> pieces;
  };

  ArchiveAttempt(const Dependencies& deps, Receiver& receiver, Spec spec, Reply<Outcome> done);

  void Stop() override;
  std::string DescribeTrouble() const override;

 private:
  void Open(const disk::Path& folder);
  void Pump();
  void OnRead(engine::StagedPiece& staged, const absl::Status& result);
  void OnError(const absl::Status& error) override;

  const ActorRef<metrics::Monitor> monitor_;
  Receiver& receiver_;
  const Spec spec_;
  Reply<Outcome> done_;
  Outcome outcome_;
  std::shared_ptr<const disk::Path> folder_;
  std::shared_ptr<const archive::VersionReader> reader_;
  size_t next_piece_ = 0;
  size_t reads_in_flight_ = 0;
};

}  // namespace rdmad::pull
