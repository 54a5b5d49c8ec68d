#include "daemon/pull/archive_attempt.h"

#include <utility>

#include "daemon/archive/archive.h"
#include "daemon/gpu/movement.h"
#include "daemon/metrics/monitor.h"
#include "kernels/checksum.h"
#include "transports/disk/disk_transport.h"

namespace rdmad::pull {
namespace {

// A network file system needs several requests at once to reach its speed.
constexpr size_t kReadsInFlight = 8;

absl::Status ReadPiece(const archive::VersionReader& reader, const plan::Piece& piece,
                       const Slice& target) {
  Gpu* gpu = target.segment->gpu().get();
  if (gpu == nullptr) return reader.Read(piece, target.data());
  std::vector<std::byte> buffer(target.size_bytes);
  RDMAD_RETURN_IF_ERROR(reader.Read(piece, buffer.data()));
  RDMAD_RETURN_IF_ERROR(Diagnose(Problem::kGpuFailed, gpu->CopyBytes(target.data(), buffer)));
  RDMAD_ASSIGN_OR_RETURN(const uint64_t arrived, gpu::ChecksumOf(target));
  if (arrived == Checksum(buffer)) return absl::OkStatus();
  return Diagnose(Problem::kGpuFailed, DataLoss("a piece changed on its way to the GPU"));
}

}  // namespace

ArchiveAttempt::ArchiveAttempt(const Dependencies& deps, Receiver& receiver, Spec spec,
                               Reply<Outcome> done)
    : Attempt(deps.pull_service.mailbox()),
      monitor_(deps.monitor),
      receiver_(receiver),
      spec_(std::move(spec)),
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
         target = staged.In(spec_.segment)] { return ReadPiece(*reader, *piece, target); },
        Then<void>(std::bind_front(&ArchiveAttempt::OnRead, this, std::ref(staged))));
  }
  if (reads_in_flight_ == 0 && done_.pending()) done_(std::move(outcome_));
}

void ArchiveAttempt::OnRead(engine::StagedPiece& staged, const absl::Status& result) {
  using State = engine::StagedPiece::State;
  --reads_in_flight_;
  staged.state = result.ok() ? State::kArrived : State::kMissing;
  if (absl::IsDataLoss(result)) ++receiver_.checksum_failures;
  if (!result.ok()) return OnError(result);
  const uint64_t bytes = staged.piece->size_bytes;
  staged.feed->arrived_bytes += bytes;
  *receiver_.bytes += bytes;
  monitor_.Send(&metrics::Monitor::OnReceived, metrics::BytesByPort{{kDiskTransport, bytes}});
  outcome_.arrived.push_back(&staged);
  Pump();
}

void ArchiveAttempt::OnError(const absl::Status& error) {
  if (outcome_.why.ok()) {
    outcome_.kind = absl::IsNotFound(error) ? Outcome::Kind::kSourceGone : Outcome::Kind::kFailed;
    outcome_.why = error;
  }
  Stop();
}

}  // namespace rdmad::pull
