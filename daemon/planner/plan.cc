#include "daemon/planner/plan.h"

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/status.h"
#include "daemon/limits.h"
#include "daemon/planner/match.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {
namespace {

// A contiguous cut at least this large gets pieces of its own, which the holder need not pack.
constexpr uint64_t kInPlaceBytes = 256 * kKiB;

// One wanted shard's share of one held shard.
struct Need {
  Cut cut;
  uint32_t want;
  bool is_repeat;  // The same box of the same tensor is also wanted under an earlier name.
};

// Of the replicas that are easiest to reach, `turn` picks one, which spreads the load.
const TileSource& ChooseReplica(const Tile& tile, const std::vector<Reach>& reach, size_t turn) {
  const TileSource* best = &tile.sources[turn % tile.sources.size()];
  for (const TileSource& source : tile.sources) {
    if (reach[source.rank] < reach[best->rank]) best = &source;
  }
  return *best;
}

Fingerprint IdOf(const Piece& piece) {
  std::vector<int64_t> words = {piece.rank};
  for (const Cut& cut : piece.cuts) {
    words.push_back(cut.shard);
    words.insert(words.end(), cut.box.offset.begin(), cut.box.offset.end());
    words.insert(words.end(), cut.box.extent.begin(), cut.box.extent.end());
  }
  return FingerprintOf(
      {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)});
}

class PlanBuilder {
 public:
  PlanBuilder(const Manifest& manifest, const Layout& wants) : manifest_(manifest), wants_(wants) {}

  // All local ranks come before any remote one.
  void AddLocalRank(int rank, const std::vector<Need>& needs) {
    const PartIndex part(manifest_.layout(rank), rank);
    plan_.local_ranks.push_back(rank);
    const size_t source = NewSource();
    for (const Need& need : needs) {
      const Cut& cut = need.cut;
      AddCopy(need, source, part.offsets_bytes[cut.shard],
              part.layout->shards[cut.shard].BoxFor(rank), cut.box);
    }
  }

  void AddRemoteRank(int rank, std::vector<Need> needs) {
    // Sorted, the pieces do not depend on the order in which a reader lists its shards.
    std::ranges::stable_sort(needs, [](const Need& a, const Need& b) {
      return std::tie(a.cut.shard, a.cut.box) < std::tie(b.cut.shard, b.cut.box);
    });
    shared_piece_.reset();
    for (auto first = needs.begin(); first != needs.end();) {
      const auto last = std::find_if(first, needs.end(), [&](const Need& other) {
        return other.cut.shard != first->cut.shard || other.cut.box != first->cut.box;
      });
      AddRemoteCut(rank, {first, last});
      first = last;
    }
  }

  PlanRef Finish(const Matches& tensors) && {
    for (Piece& piece : plan_.pieces) piece.id = IdOf(piece);
    for (uint32_t want = 0; want < tensors.size(); ++want) {
      install_.add_tensors(tensors[want].value_or(0));
      if (!tensors[want]) install_.add_missing(want);
    }
    if (wants_.everything)
      install_.mutable_contents()->ParseFromString(manifest_.ListContents()->bytes);
    plan_.copies = static_cast<size_t>(install_.copies_size());
    plan_.install = std::make_shared<Document>(install_.SerializeAsString());
    return std::make_shared<Plan>(std::move(plan_));
  }

 private:
  // `needs` all have the same cut.
  void AddRemoteCut(int rank, std::span<const Need> needs) {
    const Cut& cut = needs.front().cut;
    const PartLayout::Shard& shard = manifest_.layout(rank)->shards[cut.shard];
    const DType dtype = shard.tensor.dtype;
    const bool in_place = ByteCount(dtype, cut.box) >= kInPlaceBytes &&
                          ContiguousByteOffset(dtype, shard.BoxFor(rank), cut.box).has_value();
    for (const Box& box : SplitBox(dtype, cut.box, kMaxPieceBytes)) {
      const uint64_t size = ByteCount(dtype, box);
      const size_t index = in_place ? NewPiece(rank) : SharedPieceWithRoom(rank, size);
      Piece& piece = plan_.pieces[index];
      const uint64_t offset = RoundUp(piece.size_bytes, kShardAlignmentBytes);
      piece.cuts.push_back({cut.shard, box});
      piece.size_bytes = offset + size;
      if (in_place) {
        piece.wanted_offset_bytes =
            ContiguousByteOffset(dtype, wants_.shards[needs.front().want].box, box);
      }
      for (const Need& need : needs) {
        AddCopy(need, plan_.local_ranks.size() + index, offset, box, box);
      }
    }
  }

  size_t SharedPieceWithRoom(int rank, uint64_t size_bytes) {
    if (shared_piece_) {
      const Piece& piece = plan_.pieces[*shared_piece_];
      if (piece.cuts.size() < kMaxCutsInPiece &&
          RoundUp(piece.size_bytes, kShardAlignmentBytes) + size_bytes <= kMaxPieceBytes) {
        return *shared_piece_;
      }
    }
    return shared_piece_.emplace(NewPiece(rank));
  }

  size_t NewPiece(int rank) {
    NewSource();
    plan_.pieces.push_back({.rank = rank});
    return plan_.pieces.size() - 1;
  }

  size_t NewSource() {
    plan_.wanted_bytes.push_back(0);
    return plan_.wanted_bytes.size() - 1;
  }

  void AddCopy(const Need& need, size_t source, uint64_t offset, const Box& stored,
               const Box& box) {
    v1::InstallPlan::Copy& copy = *install_.add_copies();
    copy.set_shard(need.want);
    copy.set_source(static_cast<uint32_t>(source));
    copy.set_offset(offset);
    WriteBox(stored, *copy.mutable_stored());
    WriteBox(box, *copy.mutable_box());
    if (need.is_repeat) return;
    plan_.wanted_bytes[source] += ByteCount(wants_.shards[need.want].tensor.dtype, box);
  }

  const Manifest& manifest_;
  const Layout& wants_;
  Plan plan_;
  v1::InstallPlan install_;
  std::optional<size_t> shared_piece_;  // Where the current rank's small or strided cuts go.
};

Layout ListEverything(const Manifest& manifest) {
  Layout layout = {.everything = true};
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    layout.shards.push_back({*tensor.spec, Box::Whole(tensor.spec->shape)});
  }
  return layout;
}

}  // namespace

absl::StatusOr<PlanRef> BuildPlan(const Manifest& manifest, const Layout& asked,
                                  const std::vector<Reach>& reach_by_rank) {
  const Layout everything = asked.everything ? ListEverything(manifest) : Layout();
  const Layout& wants = asked.everything ? everything : asked;
  RDMAD_ASSIGN_OR_RETURN(const Matches tensors, MatchTensors(manifest, wants));

  absl::flat_hash_set<std::pair<uint32_t, Box>> seen;
  std::map<int, std::vector<Need>> needs_by_rank;
  uint64_t copies = 0;
  for (uint32_t want = 0; want < tensors.size(); ++want) {
    if (!tensors[want]) continue;
    const Manifest::Tensor& tensor = manifest.tensors()[*tensors[want]];
    const bool is_repeat = !seen.emplace(*tensors[want], wants.shards[want].box).second;
    for (const Tile& tile : *tensor.tiling) {
      std::optional<Box> common = Intersect(tile.box, wants.shards[want].box);
      if (!common) continue;
      copies += CeilDiv(ByteCount(tensor.spec->dtype, *common), kMaxPieceBytes);
      const TileSource& source = ChooseReplica(tile, reach_by_rank, *tensors[want]);
      needs_by_rank[source.rank].push_back(
          {{tensor.ShardOf(source), *std::move(common)}, want, is_repeat});
    }
    if (copies > kMaxCopiesInPlan) {
      return ResourceExhausted("this pull needs more than %d copies; pull fewer tensors at a time",
                               kMaxCopiesInPlan);
    }
  }

  PlanBuilder builder(manifest, wants);
  for (const auto& [rank, needs] : needs_by_rank) {
    if (reach_by_rank[rank] == Reach::kLocal) builder.AddLocalRank(rank, needs);
  }
  for (auto& [rank, needs] : needs_by_rank) {
    if (reach_by_rank[rank] != Reach::kLocal) builder.AddRemoteRank(rank, std::move(needs));
  }
  return std::move(builder).Finish(tensors);
}

}  // namespace rdmad
