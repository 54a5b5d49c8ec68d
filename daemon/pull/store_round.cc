#include "daemon/pull/store_round.h"

#include <utility>

#include "daemon/archive/archive.h"
#include "daemon/gpu/movement.h"
#include "kernels/checksum.h"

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

StoreRound::StoreRound(const Dependencies& deps, Spec spec, Reply<void> done)
    : Activity(deps.pull_service.mailbox()), spec_(std::move(spec)), done_(std::move(done)) {
  const FoundVersion& found = *spec_.found;
  deps.archive.Send(&archive::Archive::Obtain, found.model, found.version,
                    IfOk<archive::FolderRef>([this](archive::FolderRef folder) {
                      folder_ = std::move(folder);
                      Open(*folder_);
                    }));
}

void StoreRound::Stop() {
  failure_.Update(absl::CancelledError());
  Pump();
}

void StoreRound::Open(const disk::Path& folder) {
  std::vector<const plan::Piece*> pieces;
  pieces.reserve(spec_.pieces.size());
  for (const StagedPiece* staged : spec_.pieces) pieces.push_back(staged->piece);
  Offload(
      Work::kStore,
      [folder, found = spec_.found, plan = spec_.plan, pieces = std::move(pieces)] {
        return archive::VersionReader::Open(folder, found->version, found->manifest, pieces);
      },
      IfOk<std::shared_ptr<const archive::VersionReader>>([this](auto reader) {
        reader_ = std::move(reader);
        Pump();
      }));
}

void StoreRound::Pump() {
  for (; failure_.ok() && !spec_.pieces.empty() && reads_in_flight_ < kReadsInFlight;
       spec_.pieces.pop_front()) {
    StagedPiece* staged = spec_.pieces.front();
    ++reads_in_flight_;
    staged->being_read = true;
    Offload(
        Work::kStore,
        [reader = reader_, plan = spec_.plan, piece = staged->piece,
         target = staged->In(spec_.segment)] { return ReadPiece(*reader, *piece, target); },
        Then<void>([this, staged](const absl::Status& result) {
          if (result.ok() || absl::IsDataLoss(result)) spec_.on_piece(*staged, result.ok());
          failure_.Update(result);
          --reads_in_flight_;
          staged->being_read = false;
          Pump();
        }));
  }
  if (reads_in_flight_ == 0) done_(failure_);
}

}  // namespace rdmad::pull
