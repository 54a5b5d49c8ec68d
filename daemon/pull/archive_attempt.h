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
    memory::BufferRef buffer;
    std::vector<engine::StagedPiece*> pieces;
  };

  ArchiveAttempt(const Dependencies& deps, Receiver& receiver, Spec spec, Reply<Outcome> done);

  void Stop() override;
  std::string DescribeTrouble() const override;

 private:
  void Open(const disk::Path& folder);
  void Pump();
  void OnRead(engine::StagedPiece& staged, const absl::Status& result);
  void StartUpload();
  void Settle(const std::vector<engine::StagedPiece*>& pieces, const absl::Status& result);
  void OnError(const absl::Status& error) override;

  const ActorRef<metrics::Monitor> monitor_;
  const std::shared_ptr<gpu::Gpus> gpus_;
  Receiver& receiver_;
  const Spec spec_;
  const memory::Extents extents_;
  Reply<Outcome> done_;
  Outcome outcome_;
  std::shared_ptr<const disk::Path> folder_;
  std::shared_ptr<const archive::VersionReader> reader_;
  size_t next_piece_ = 0;
  size_t reads_in_flight_ = 0;

  // Pieces that are at home, on their way to the GPU.
  std::vector<engine::StagedPiece*> landed_;
  uint64_t landed_bytes_ = 0;
  bool uploading_ = false;
};

}  // namespace rdmad::pull
