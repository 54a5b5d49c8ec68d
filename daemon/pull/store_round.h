#pragma once

#include <deque>
#include <memory>

#include "daemon/archive/version_reader.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/rail_round.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Reads pieces from the store, first having the holders write their version there if need be.
class StoreRound final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    std::shared_ptr<const void> plan;  // Keeps the pieces' cuts alive for the workers.
    SegmentRef segment;
    std::deque<StagedPiece*> pieces;
    OnPiece on_piece;
  };

  // After an error, no read is under way (PINNED).
  StoreRound(const Dependencies& deps, Spec spec, Reply<void> done);

  // Starts no more reads, and ends when those under way have.
  void Stop();

  bool is_reading() const { return reader_ != nullptr; }

 private:
  void Open(const disk::Path& folder);
  void Pump();
  void OnError(const absl::Status& error) override { done_(error); }

  Spec spec_;
  Reply<void> done_;
  std::shared_ptr<const disk::Path> folder_;
  std::shared_ptr<const archive::VersionReader> reader_;
  size_t reads_in_flight_ = 0;
  absl::Status failure_;
};

}  // namespace rdmad::pull
