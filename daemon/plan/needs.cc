#include "daemon/plan/needs.h"

#include <algorithm>

#include "common/status.h"
#include "daemon/base/limits.h"

namespace rdmad::plan {
namespace {

// Upper bounds on memory. A copy is an entry of the install plan, which is a string that doubles as
// it grows. A cut is an entry of a piece.
constexpr uint64_t kBytesPerNeed = 112;  // Allows for a list of shards of its own.
constexpr uint64_t kBytesPerCopy = 64;
constexpr uint64_t kBytesPerCopyDimension = 24;
constexpr uint64_t kBytesPerCut = 192;
constexpr uint64_t kBytesPerCutDimension = 16;
constexpr uint64_t kBytesPerPiece = 256;

// The smallest stripe. Reading a large box in stripes from several replicas keeps one NIC from
// sending it to every reader.
constexpr uint64_t kLeastStripeBytes = 32 * kMiB;

}  // namespace

absl::StatusOr<NeedFinder::Size> NeedFinder::Measure() {
  Size size;
  SearchBudget budget;
  for (const Family& family : families_) {
    const absl::Status searched = IndexFor(family).ForEachMeeting(
        *family.box, budget, [&](const Tile& tile, int64_t elements) {
          budget.AddCopy();
          AddSize(family, tile, elements, size);
        });
    if (size.copies > kMaxCopiesInPlan) {
      return ResourceExhausted("this pull needs more than %d copies; pull fewer tensors at a time",
                               kMaxCopiesInPlan);
    }
    RDMAD_RETURN_IF_ERROR(EldestOf(family).spec->Blame(searched));
  }
  return size;
}

absl::StatusOr<std::map<int, Needs>> NeedFinder::ListByRank() {
  std::map<int, Needs> by_rank;
  SearchBudget budget;
  for (const Family& family : families_) {
    absl::flat_hash_map<uint32_t, ShardList> shards_by_entry;
    const auto add = [&](const Tile& tile, int64_t elements) {
      budget.AddCopy();
      const size_t members = family.members.size();
      const size_t shares = std::min(members, tile.sources.size());
      const uint32_t stripes = CountStripes(family, tile, elements);
      for (size_t turn = 0; turn < shares * stripes; ++turn) {
        const TileSource& source = ChooseReplica(tile, family.members.front().tensor + turn);
        ShardList& shards = shards_by_entry[source.entry];
        if (shards == nullptr) shards = family.ListShards(manifest_, source);
        const size_t share = turn / stripes;
        const auto first = static_cast<uint32_t>(members * share / shares);
        const auto end = static_cast<uint32_t>(members * (share + 1) / shares);
        by_rank[source.rank].push_back({&family, &tile.box, shards, first, end - first,
                                        static_cast<uint32_t>(turn % stripes), stripes});
      }
    };
    RDMAD_RETURN_IF_ERROR(IndexFor(family).ForEachMeeting(*family.box, budget, add));
  }
  return by_rank;
}

const Manifest::Tensor& NeedFinder::EldestOf(const Family& family) const {
  return manifest_.tensors()[family.members.front().tensor];
}

const TileIndex& NeedFinder::IndexFor(const Family& family) {
  const Tiling* tiling = EldestOf(family).tiling;
  return indexes_.try_emplace(tiling, *tiling).first->second;
}

const TileSource& NeedFinder::NearestReplica(const Tile& tile) {
  if (tile.sources.size() == 1) return tile.sources.front();
  const TileSource*& nearest = nearest_[&tile];
  if (nearest == nullptr) {
    nearest = std::ranges::min_element(
        tile.sources, {}, [this](const TileSource& source) { return reach_[source.rank]; });
  }
  return *nearest;
}

// Of the replicas that are easiest to reach, `turn` picks one, which spreads the load.
const TileSource& NeedFinder::ChooseReplica(const Tile& tile, size_t turn) {
  const TileSource& next = tile.sources[turn % tile.sources.size()];
  const TileSource& nearest = NearestReplica(tile);
  return reach_[next.rank] == reach_[nearest.rank] ? next : nearest;
}

// How many replicas to read one box from. A rank sends through the NIC beside its GPU, so if every
// reader took a large embedding from one rank, that NIC would hold up the step.
uint32_t NeedFinder::CountStripes(const Family& family, const Tile& tile, int64_t elements) {
  const auto bytes = static_cast<uint64_t>(elements * DTypeBits(family.dtype) / 8);
  const uint64_t most =
      std::min(tile.sources.size() / family.members.size(), bytes / kLeastStripeBytes);
  return most > 1 && reach_[NearestReplica(tile).rank] >= Reach::kRemote ? most : 1;
}

void NeedFinder::AddSize(const Family& family, const Tile& tile, int64_t elements, Size& size) {
  if (size.copies > kMaxCopiesInPlan) return;  // So that no sum can wrap.
  const auto bytes = static_cast<uint64_t>(elements * DTypeBits(family.dtype) / 8);
  const uint64_t boxes = CeilDiv(bytes, kMaxPieceBytes);
  const size_t members = family.members.size();
  const size_t dimensions = tile.box.dimensions();
  const size_t shares =
      std::min(members, tile.sources.size()) * CountStripes(family, tile, elements);
  size.copies += boxes * (members + family.echoes.size());

  // One entry repeats for many members, unless they are far apart or large.
  uint64_t entries = members + family.echoes.size();
  if (reach_[NearestReplica(tile).rank] != Reach::kLocal) {
    const bool is_alone = bytes >= kInPlaceBytes || family.box->Contains(tile.box);
    const uint64_t pieces = (members * bytes / (is_alone ? kInPlaceBytes : kMaxPieceBytes / 2)) +
                            (members / kMaxCutsInPiece);
    const uint64_t cuts = is_alone ? boxes * members : shares + pieces;
    entries = cuts + (boxes * family.echoes.size());
    size.memory_bytes += (std::min(pieces, cuts) * kBytesPerPiece) +
                         (cuts * (kBytesPerCut + (kBytesPerCutDimension * dimensions)));
  }
  const size_t lists = std::min(shares, EldestOf(family).entries.size());
  size.memory_bytes += (shares * kBytesPerNeed) + (lists * members * sizeof(uint32_t)) +
                       (entries * (kBytesPerCopy + (kBytesPerCopyDimension * dimensions)));
}

}  // namespace rdmad::plan
