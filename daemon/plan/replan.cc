#include "daemon/plan/replan.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "daemon/plan/remainder.h"
#include "daemon/plan/tile_index.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::plan {
namespace {

// Each copy from a lost piece is compared with every cut of its tensor in stock. This many
// comparisons take seconds.
constexpr uint64_t kMaxStockComparisons = uint64_t{1} << 28U;

// One cut of a piece in stock.
struct Lot {
  const Piece* piece;
  uint64_t offset_bytes;
  Box box;
};

// Groups the stock's cuts by tensor, smallest first, so that few unwanted bytes are fetched.
std::map<uint32_t, std::vector<Lot>> IndexStock(const Manifest& manifest,
                                                const std::vector<Piece>& stock) {
  std::map<uint32_t, std::vector<Lot>> lots;
  for (const Piece& piece : stock) {
    uint64_t offset = 0;
    for (const auto& [shard, box] : piece.cuts) {
      const TensorSpec& tensor = manifest.layout(piece.rank)->shards[shard].tensor;
      if (const auto index = manifest.Find(tensor.name))
        lots[*index].push_back({&piece, offset, box});
      offset = RoundUp(offset + ByteCount(tensor.dtype, box), kShardAlignmentBytes);
    }
  }
  for (auto& [tensor, list] : lots) {
    std::ranges::stable_sort(list, {}, [](const Lot& lot) { return lot.box.Elements(); });
  }
  return lots;
}

class Replanner {
 public:
  Replanner(const Manifest& manifest, const Plan& plan, const std::vector<Piece>& stock)
      : manifest_(manifest), old_(plan), lots_(IndexStock(manifest, stock)) {
    plan_.local_ranks = plan.local_ranks;
    plan_.wanted_bytes.resize(plan.local_ranks.size());
  }

  absl::StatusOr<PlanRef> Run(const std::vector<bool>& lost_ranks) && {
    if (!install_.ParseFromString(old_.install->bytes)) return Internal("a plan is malformed");
    google::protobuf::RepeatedPtrField<Copy> copies;
    copies.Swap(install_.mutable_copies());
    for (Copy& copy : copies) {
      const uint32_t repeats = copy.repeats();
      const uint64_t stride_bytes = copy.stride();
      copy.clear_repeats();
      copy.clear_stride();
      for (uint32_t i = 0; i <= repeats; ++i) {
        RDMAD_RETURN_IF_ERROR(Redirect(copy, lost_ranks));
        copy.set_shard(install_.next(static_cast<int>(copy.shard())));
        copy.set_offset(copy.offset() + stride_bytes);
      }
    }
    plan_.copies = plan_.copies_made = install_.copies().size();
    plan_.install = std::make_shared<Document>(install_.SerializeAsString());
    return std::make_shared<Plan>(std::move(plan_));
  }

 private:
  using Copy = v1::InstallPlan::Copy;

  uint32_t TensorOf(const Copy& copy) const {
    return install_.tensors(static_cast<int>(copy.shard()));
  }

  absl::Status Redirect(const Copy& copy, const std::vector<bool>& lost_ranks) {
    size_t source = copy.source();
    if (source >= old_.local_ranks.size()) {
      const Piece& piece = old_.pieces[source - old_.local_ranks.size()];
      if (lost_ranks[piece.rank]) return TakeFromStock(copy);
      source = SourceFor(piece);
    }
    Add(copy, source);
    return absl::OkStatus();
  }

  absl::Status TakeFromStock(Copy copy) {
    std::vector<Box> missing = {ReadBox(copy.box())};
    for (const Lot& lot : lots_[TensorOf(copy)]) {
      comparisons_ += missing.size();
      if (comparisons_ > kMaxStockComparisons) {
        return ResourceExhausted(
            "other nodes have it in too many pieces to search, in %d comparisons",
            kMaxStockComparisons);
      }
      const auto meets = [&](const Box& box) { return CommonElements(box, lot.box) > 0; };
      if (std::ranges::none_of(missing, meets)) continue;
      std::vector<Box> rest;
      for (const Box& box : missing) {
        const std::optional<Box> common = Intersect(box, lot.box);
        if (!common) {
          rest.push_back(box);
          continue;
        }
        AddRemainder(box, *common, rest);
        copy.clear_stored();
        copy.clear_box();
        copy.set_offset(lot.offset_bytes);
        WriteBox(lot.box, *copy.mutable_stored());
        WriteBox(*common, *copy.mutable_box());
        Add(copy, SourceFor(*lot.piece));
      }
      missing = std::move(rest);
      if (missing.empty()) return absl::OkStatus();
    }
    return NotFound("no other node has box %s of tensor %s", missing.front().ToString(),
                    Quote(manifest_.tensors()[TensorOf(copy)].spec->name));
  }

  size_t SourceFor(const Piece& piece) {
    const auto [source, is_new] = sources_.try_emplace(piece.id, plan_.wanted_bytes.size());
    if (is_new) {
      plan_.pieces.push_back(piece);
      plan_.wanted_bytes.push_back(0);
    }
    return source->second;
  }

  void Add(const Copy& copy, size_t source) {
    (*install_.add_copies() = copy).set_source(static_cast<uint32_t>(source));
    const Box box = ReadBox(copy.box());
    if (!counted_.emplace(TensorOf(copy), box).second) return;
    plan_.wanted_bytes[source] += ByteCount(manifest_.tensors()[TensorOf(copy)].spec->dtype, box);
  }

  const Manifest& manifest_;
  const Plan& old_;
  std::map<uint32_t, std::vector<Lot>> lots_;
  uint64_t comparisons_ = 0;
  Plan plan_;
  v1::InstallPlan install_;
  std::map<Fingerprint, size_t> sources_;
  std::set<std::pair<uint32_t, Box>> counted_;  // Tied names count once.
};

}  // namespace

absl::StatusOr<PlanRef> Replan(const Manifest& manifest, const Plan& plan,
                               const std::vector<bool>& lost_ranks,
                               const std::vector<Piece>& stock) {
  return Replanner(manifest, plan, stock).Run(lost_ranks);
}

uint64_t ReplanningBytes(const Manifest& manifest, const Plan& plan,
                         const std::vector<DocumentRef>& lists) {
  constexpr uint64_t kBytesPerNewCopy = 512;
  constexpr uint64_t kBytesPerListedByte = 128;  // One byte can name a cut.
  uint64_t bytes = UnpackedBytes(plan) + (kBytesPerNewCopy * plan.copies_made);
  for (const DocumentRef& list : lists) bytes += kBytesPerListedByte * list->bytes.size();
  for (int rank = 0; rank < manifest.world_size(); ++rank) {
    bytes += sizeof(uint64_t) * manifest.layout(rank)->shards.size();  // Its PartIndex.
  }
  return bytes;
}

bool IsReplicaFor(const Manifest& manifest, const Piece& piece, int other) {
  for (const Cut& cut : piece.cuts) {
    const std::string& name = manifest.layout(piece.rank)->shards[cut.shard].tensor.name;
    const std::optional<uint32_t> index = manifest.Find(name);
    if (!index) return false;
    const Manifest::Tensor& tensor = manifest.tensors()[*index];
    const auto is_other = [&](const TileSource& source) {
      return source.rank == other && tensor.ShardOf(source) == cut.shard;
    };
    const auto serves = [&](const Tile& tile) {
      return tile.box.Contains(cut.box) && std::ranges::any_of(tile.sources, is_other);
    };
    if (std::ranges::none_of(*tensor.tiling, serves)) return false;
  }
  return true;
}

}  // namespace rdmad::plan
