#include "daemon/archive/version_reader.h"

#include <algorithm>

#include "common/status.h"
#include "daemon/archive/shard_reader.h"

namespace rdmad::archive {

absl::StatusOr<std::shared_ptr<const VersionReader>> VersionReader::Open(
    const disk::Path& folder, const wire::Version& version, plan::ManifestRef manifest,
    const std::vector<const plan::Piece*>& pieces) {
  auto reader = std::make_shared<VersionReader>();
  reader->folder_ = folder;
  reader->manifest_ = std::move(manifest);
  for (const plan::Piece* piece : pieces) {
    for (const plan::Cut& cut : piece->cuts) {
      const absl::Status opened =
          reader->OpenRank(version, reader->FindOwner(piece->rank, cut.shard).first);
      if (absl::IsNotFound(opened) && Exists(folder).value_or(false)) {
        return Damaged(folder, opened.message());
      }
      RDMAD_RETURN_IF_ERROR(opened);
    }
  }
  return reader;
}

absl::Status VersionReader::OpenRank(const wire::Version& version, int rank) {
  const auto [entry, is_new] = parts_.try_emplace(rank);
  if (!is_new) return absl::OkStatus();
  auto& [record, files] = entry->second;
  RDMAD_ASSIGN_OR_RETURN(record, ReadPartRecord(folder_, rank));
  if (record.id() != version.parts(rank).id()) {
    return Damaged(folder_ / PartRecordName(rank), "it belongs to another version");
  }
  std::sort(record.mutable_shards()->pointer_begin(), record.mutable_shards()->pointer_end(),
            [](const auto* a, const auto* b) { return a->shard() < b->shard(); });
  for (const std::string& name : record.files()) {
    RDMAD_ASSIGN_OR_RETURN(disk::File file,
                           disk::File::Open(folder_ / disk::Path(name).filename()));
    files.push_back(std::move(file));
  }
  return absl::OkStatus();
}

std::pair<int, uint32_t> VersionReader::FindOwner(int rank, uint32_t shard) const {
  const plan::PartLayout::Shard& held = manifest_->layout(rank)->shards[shard];
  const plan::Manifest::Tensor& tensor = manifest_->tensors()[*manifest_->Find(held.tensor.name)];
  const auto tile =
      std::ranges::lower_bound(*tensor.tiling, held.BoxFor(rank), std::less(), &plan::Tile::box);
  return {tile->sources.front().rank, tensor.ShardOf(tile->sources.front())};
}

absl::Status VersionReader::Read(const plan::Piece& piece, std::byte* target) const {
  uint64_t end = 0;
  for (const plan::Cut& cut : piece.cuts) {
    const auto [rank, shard] = FindOwner(piece.rank, cut.shard);
    const auto& [record, files] = parts_.at(rank);
    const auto stored =
        std::ranges::lower_bound(record.shards(), shard, {}, &wire::StoredPart::Shard::shard);
    if (stored == record.shards().end() || stored->shard() != shard ||
        stored->file() >= files.size()) {
      return Damaged(folder_ / PartRecordName(rank), "it lacks a shard");
    }
    const plan::PartLayout::Shard& held = manifest_->layout(rank)->shards[shard];
    const uint64_t start = RoundUp(end, kShardAlignmentBytes);
    RDMAD_RETURN_IF_ERROR(
        ReadBox({&files[stored->file()],
                 stored->offset(),
                 held.tensor.dtype,
                 held.BoxFor(rank),
                 {stored->checksums().data(), static_cast<size_t>(stored->checksums_size())}},
                cut.box, target + start));
    end = start + ByteCount(held.tensor.dtype, cut.box);
  }
  return absl::OkStatus();
}

}  // namespace rdmad::archive
