#include "daemon/pull/archive_attempt.h"

#include <utility>

#include "daemon/archive/archive.h"
#include "daemon/engine/tuning.h"
#include "daemon/gpu/movement.h"
#include "daemon/metrics/monitor.h"
#include "transports/disk/disk_transport.h"

namespace rdmad::pull {
namespace {

// A network file system needs several requests at once to reach its speed.
constexpr size_t kReadsInFlight = 8;

// Copies pieces from their home, and checks them on the GPU (CHECKED).
absl::Status Upload(gpu::Gpus& gpus, const gpu::SliceBatch& batch) {
  std::vector<Slice> at_home;
  at_home.reserve(batch.copies.size());
  for (const gpu::SliceBatch::Copy& copy : batch.copies) at_home.push_back(copy.source);
  RDMAD_ASSIGN_OR_RETURN(const auto results,
                         gpu::Run(gpus, *batch.hashed.front().segment->gpu(), batch));
  if (results.checksums == gpu::ChecksumsOf(at_home)) return absl::OkStatus();
  return Diagnose(Problem::kGpuFailed, DataLoss("a piece changed on its way to the GPU"));
}

}  // namespace

ArchiveAttempt::ArchiveAttempt(const Dependencies& deps, Receiver& receiver, Spec spec,
                               Reply<Outcome> done)
    : Attempt(deps.pull_service.mailbox()),
      monitor_(deps.monitor),
      gpus_(deps.gpus),
      receiver_(receiver),
      spec_(std::move(spec)),
      extents_(spec_.buffer->Hold()),
      done_(std::move(done)) {
  const FoundVersion& found = *spec_.found;
  deps.archive.Send(&archive::Archive::Obtain, found.model, found.version,
                    IfOk<archive::FolderRef>([this](archive::FolderRef folder) {
                      folder_ = std::move(folder);
                      Open(*folder_);
                    }));
}

void ArchiveAttempt::Stop() {
  next_piece_ = spec_.pieces.size();
  Pump();
}

std::string ArchiveAttempt::DescribeTrouble() const {
  return reader_ == nullptr ? "the version is still being written to the store" : "";
}

void ArchiveAttempt::Open(const disk::Path& folder) {
  std::vector<const plan::Piece*> pieces;
  pieces.reserve(spec_.pieces.size());
  for (const engine::StagedPiece* staged : spec_.pieces) pieces.push_back(staged->piece);
  Offload(
      Work::kStore,
      [folder, found = spec_.found, table = spec_.table, pieces = std::move(pieces)] {
        return archive::VersionReader::Open(folder, found->version, found->manifest, pieces);
      },
      IfOk<std::shared_ptr<const archive::VersionReader>>([this](auto reader) {
        reader_ = std::move(reader);
        Pump();
      }));
}

void ArchiveAttempt::Pump() {
  for (; next_piece_ < spec_.pieces.size() && reads_in_flight_ < kReadsInFlight; ++next_piece_) {
    engine::StagedPiece& staged = *spec_.pieces[next_piece_];
    ++reads_in_flight_;
    staged.state = engine::StagedPiece::State::kFilling;
    Offload(
        Work::kStore,
        [reader = reader_, table = spec_.table, piece = staged.piece,
         target = staged.In(extents_.home)] { return reader->Read(*piece, target.data()); },
        Then<void>(std::bind_front(&ArchiveAttempt::OnRead, this, std::ref(staged))));
  }
  if (!uploading_ && !landed_.empty() &&
      (reads_in_flight_ == 0 || landed_bytes_ >= engine::kGpuBatchBytes)) {
    StartUpload();
  }
  if (reads_in_flight_ == 0 && !uploading_ && done_.pending()) done_(std::move(outcome_));
}

void ArchiveAttempt::OnRead(engine::StagedPiece& staged, const absl::Status& result) {
  --reads_in_flight_;
  if (!result.ok() || !extents_.IsOnGpu(staged.offset_bytes, staged.piece->size_bytes)) {
    return Settle({&staged}, result);
  }
  landed_.push_back(&staged);
  landed_bytes_ += staged.piece->size_bytes;
  Pump();
}

void ArchiveAttempt::StartUpload() {
  gpu::SliceBatch batch;
  for (const engine::StagedPiece* staged : landed_) {
    batch.copies.push_back({staged->In(extents_.home), staged->In(extents_)});
    batch.hashed.push_back(staged->In(extents_));
  }
  uploading_ = true;
  landed_bytes_ = 0;
  Offload(
      Work::kGpu, [gpus = gpus_, batch = std::move(batch)] { return Upload(*gpus, batch); },
      Then<void>([this, pieces = std::exchange(landed_, {})](const absl::Status& result) {
        uploading_ = false;
        Settle(pieces, result);
      }));
}

void ArchiveAttempt::Settle(const std::vector<engine::StagedPiece*>& pieces,
                            const absl::Status& result) {
  using State = engine::StagedPiece::State;
  for (engine::StagedPiece* staged : pieces) {
    staged->state = result.ok() ? State::kArrived : State::kMissing;
    if (!result.ok()) continue;
    const uint64_t bytes = staged->piece->size_bytes;
    staged->feed->arrived_bytes += bytes;
    *receiver_.bytes += bytes;
    monitor_.Send(&metrics::Monitor::OnReceived, metrics::BytesByPort{{kDiskTransport, bytes}});
    outcome_.arrived.push_back(staged);
  }
  if (absl::IsDataLoss(result)) ++receiver_.checksum_failures;
  result.ok() ? Pump() : OnError(result);
}

void ArchiveAttempt::OnError(const absl::Status& error) {
  if (outcome_.why.ok()) {
    outcome_.kind = absl::IsNotFound(error) ? Outcome::Kind::kSourceGone : Outcome::Kind::kFailed;
    outcome_.why = error;
  }
  Stop();
}

}  // namespace rdmad::pull
