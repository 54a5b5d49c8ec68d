#include "daemon/plan/plan.h"

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "common/check.h"
#include "common/status.h"
#include "daemon/plan/needs.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::plan {
namespace {

// The most memory that it takes to match a name, and to list its shard.
constexpr uint64_t kBytesPerName = 512;

Needs OneByOne(const Needs& needs) {
  Needs singles;
  for (const Need& need : needs) {
    for (uint32_t member = need.first; member < need.end(); ++member) {
      singles.push_back(
          {need.family, need.held, need.shards, member, 1, need.stripe, need.stripes});
    }
  }
  return singles;
}

class PlanBuilder {
 public:
  PlanBuilder(const Manifest& manifest, const Layout& wants) : manifest_(manifest), wants_(wants) {}

  // Add all local ranks, arranged or not, before any remote rank.
  void AddLocalRank(int rank, const Needs& needs) {
    const PartIndex part(manifest_.layout(rank), rank);
    plan_.local_ranks.push_back(rank);
    const size_t source = NewSource();
    for (const Need& need : needs) {
      const Box box = need.box();
      const auto offset_of = [&](uint32_t i) { return part.offsets_bytes[need.ShardOf(i)]; };
      for (uint32_t first = need.first, end = 0; first < need.end(); first = end) {
        Spacing spacing = {source, offset_of(first)};
        end = first + 1;
        if (end < need.end() && offset_of(end) > spacing.offset_bytes) {
          spacing.stride_bytes = offset_of(end) - spacing.offset_bytes;
          while (end < need.end() && offset_of(end) == spacing.At(end - first)) ++end;
        }
        AddCopies(*need.family, first, end, spacing, *need.held, box);
      }
    }
  }

  void AddArrangedRank(int rank, const Needs& needs, const Arrangement& arrangement) {
    plan_.local_ranks.push_back(rank);
    const size_t source = NewSource();
    for (const Need& need : needs) {
      const Box box = need.box();
      for (uint32_t member = need.first; member < need.end(); ++member) {
        for (const Arrangement::Tile& tile : arrangement.TilesOf(need.ShardOf(member))) {
          if (const std::optional<Box> common = Intersect(*tile.box, box)) {
            AddCopies(*need.family, member, member + 1, {source, tile.offset_bytes}, *tile.stored,
                      *common);
          }
        }
      }
    }
  }

  void AddRemoteRank(int rank, Needs needs) {
    // Whole shards that keep their order are often side by side, and then need no packing.
    if (std::ranges::all_of(needs, &Need::is_whole)) needs = OneByOne(needs);
    // Sorted, the pieces do not depend on the order in which a reader lists its shards.
    std::ranges::sort(needs, [](const Need& a, const Need& b) {
      if (a.ShardOf(a.first) != b.ShardOf(b.first)) return a.ShardOf(a.first) < b.ShardOf(b.first);
      if (*a.family->box != *b.family->box) return *a.family->box < *b.family->box;
      return a.stripe < b.stripe;
    });
    shared_pieces_ = {};
    for (const Need& need : needs) AddRemoteNeed(rank, need);
  }

  PlanRef Finish(const Matching& matching, const std::vector<Family>& families) && {
    const Matches& tensors = matching.tensors;
    for (Piece& piece : plan_.pieces) piece.id = IdOf(piece);
    for (uint32_t want = 0; want < tensors.size(); ++want) {
      install_.add_tensors(tensors[want].value_or(0));
      if (!tensors[want]) install_.add_missing(want);
    }
    install_.mutable_borrowed()->Add(matching.borrowed.begin(), matching.borrowed.end());
    for (const absl::string_view name : matching.unread) {
      install_.add_unread(name.data(), name.size());
      plan_.unread_bytes += name.size();
    }
    while (install_.next_size() < install_.tensors_size()) install_.add_next(0);
    for (const Family& family : families) {
      for (size_t i = 1; i < family.members.size(); ++i) {
        install_.set_next(static_cast<int>(family.members[i - 1].want), family.members[i].want);
      }
    }
    if (wants_.everything) {  // This daemon serialised the contents, so they parse.
      std::ignore = install_.mutable_contents()->ParseFromString(manifest_.ListContents()->bytes);
    }
    RDMAD_CHECK(install_.AppendToString(&serialised_));
    plan_.install = std::make_shared<Document>(std::move(serialised_));
    return std::make_shared<Plan>(std::move(plan_));
  }

 private:
  // Where evenly spaced boxes lie.
  struct Spacing {
    size_t source;
    uint64_t offset_bytes;
    uint64_t stride_bytes = 0;

    uint64_t At(uint32_t index) const { return offset_bytes + (index * stride_bytes); }
  };

  void AddRemoteNeed(int rank, const Need& need) {
    const DType dtype = need.family->dtype;
    const Box needed = need.box();
    const bool in_place = ByteCount(dtype, needed) >= kInPlaceBytes &&
                          ContiguousByteOffset(dtype, *need.held, needed).has_value();
    const std::vector<Box> all_boxes = SplitBox(dtype, needed, kMaxPieceBytes);
    const Interval stripe = Chunk(std::ssize(all_boxes), need.stripes, need.stripe);
    const auto boxes = std::span(all_boxes).subspan(stripe.offset, stripe.extent);
    for (uint32_t first = need.first, count = 1; first < need.end(); first += count) {
      for (const Box& box : boxes) {
        const uint64_t size = ByteCount(dtype, box);
        const size_t index =
            in_place ? NewPiece(rank) : SharedPieceWithRoom(rank, *need.family, size);
        Piece& piece = plan_.pieces[index];
        if (in_place) {
          piece.wanted_offset_bytes = ContiguousByteOffset(dtype, *need.family->box, box);
        } else if (all_boxes.size() == 1) {
          count = std::min(need.end() - first, RoomIn(piece, size));
        }
        const Spacing spacing = {plan_.local_ranks.size() + index,
                                 RoundUp(piece.size_bytes, kShardAlignmentBytes),
                                 RoundUp(size, kShardAlignmentBytes)};
        piece.cuts.Add({box, std::span(*need.shards).subspan(first, count), need.shards});
        piece.size_bytes = spacing.At(count - 1) + size;
        AddCopies(*need.family, first, first + count, spacing, box, box);
      }
    }
  }

  // Whole tensors and partial boxes go into separate pieces. Other readers are likely to want the
  // same whole tensors but different boxes, so the whole tensors then form equal pieces, which an
  // arranged snapshot stores only once.
  size_t SharedPieceWithRoom(int rank, const Family& family, uint64_t size_bytes) {
    const Dims& shape = manifest_.tensors()[family.members.front().tensor].spec->shape;
    std::optional<size_t>& shared = shared_pieces_.at(family.box->extent == shape ? 1 : 0);
    if (shared && RoomIn(plan_.pieces[*shared], size_bytes) > 0) return *shared;
    return shared.emplace(NewPiece(rank));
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

  // For the members from `first` up to `end`, and their echoes.
  void AddCopies(const Family& family, uint32_t first, uint32_t end, const Spacing& spacing,
                 const Box& stored, const Box& box) {
    const auto add = [&](uint32_t want, uint32_t member) -> v1::InstallPlan::Copy& {
      v1::InstallPlan::Copy& copy = *install_.add_copies();
      copy.set_shard(want);
      copy.set_source(static_cast<uint32_t>(spacing.source));
      copy.set_offset(spacing.At(member - first));
      WriteBox(stored, *copy.mutable_stored());
      WriteBox(box, *copy.mutable_box());
      return copy;
    };
    v1::InstallPlan::Copy& copy = add(family.members[first].want, first);
    copy.set_repeats(end - first - 1);
    if (copy.repeats() > 0) copy.set_stride(spacing.stride_bytes);
    plan_.wanted_bytes[spacing.source] += (end - first) * ByteCount(family.dtype, box);
    for (auto echo = std::ranges::lower_bound(family.echoes, first, {}, &Family::Echo::member);
         echo != family.echoes.end() && echo->member < end; ++echo) {
      add(echo->want, echo->member);
    }
    plan_.copies_made += copy.repeats() + install_.copies().size();
    plan_.copies += install_.copies().size();
    // Flush now: concatenated protobuf messages parse as one, and a copy is ten times smaller once
    // serialised.
    RDMAD_CHECK(install_.AppendToString(&serialised_));
    install_.clear_copies();
  }

  const Manifest& manifest_;
  const Layout& wants_;
  Plan plan_;
  std::string serialised_;   // The install plan so far.
  v1::InstallPlan install_;  // What has yet to be appended to `serialised_`.

  // The open pieces for the current rank's small or strided cuts: [0] for partial boxes, and [1]
  // for whole tensors.
  std::array<std::optional<size_t>, 2> shared_pieces_;
};

Layout ListEverything(const Manifest& manifest) {
  Layout layout = {.everything = true};
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    layout.shards.push_back({*tensor.spec, Box::Whole(tensor.spec->shape)});
  }
  return layout;
}

}  // namespace

uint64_t UnpackedBytes(const Plan& plan) {
  constexpr uint64_t kBytesPerByte = 16;
  constexpr uint64_t kBytesPerCopyMade = 64;
  return (kBytesPerByte * plan.install->bytes.size()) + (kBytesPerCopyMade * plan.copies_made);
}

absl::StatusOr<PlanRef> BuildPlan(const Manifest& manifest, const Layout& asked,
                                  const std::vector<Reach>& reach_by_rank,
                                  const Workspace& workspace, const Arrangements& arrangements) {
  constexpr absl::string_view kJob = "the plan of this pull";
  const uint64_t name_bytes =
      kBytesPerName * std::max(asked.shards.size(), manifest.tensors().size());
  RDMAD_ASSIGN_OR_RETURN(Workspace::Reservation room, workspace.Reserve(name_bytes, kJob));
  const Layout everything = asked.everything ? ListEverything(manifest) : Layout();
  const Layout& wants = asked.everything ? everything : asked;
  RDMAD_ASSIGN_OR_RETURN(const Matching matching, MatchTensors(manifest, wants));
  const std::vector<Family> families = FindFamilies(manifest, wants, matching.tensors);

  NeedFinder finder(manifest, families, reach_by_rank);
  RDMAD_ASSIGN_OR_RETURN(const NeedFinder::Size size, finder.Measure());
  uint64_t tile_bytes = 0;
  for (const auto& [rank, arrangement] : arrangements) {
    tile_bytes += Arrangement::kPlanningBytesPerCut * arrangement->cuts();
  }
  room.reset();
  RDMAD_ASSIGN_OR_RETURN(room,
                         workspace.Reserve(name_bytes + size.memory_bytes + tile_bytes, kJob));
  RDMAD_ASSIGN_OR_RETURN(auto needs_by_rank, finder.ListByRank());

  PlanBuilder builder(manifest, wants);
  for (const auto& [rank, needs] : needs_by_rank) {
    if (reach_by_rank[rank] != Reach::kLocal) continue;
    const auto arranged = arrangements.find(rank);
    arranged == arrangements.end() ? builder.AddLocalRank(rank, needs)
                                   : builder.AddArrangedRank(rank, needs, *arranged->second);
  }
  for (auto& [rank, needs] : needs_by_rank) {
    if (reach_by_rank[rank] != Reach::kLocal) builder.AddRemoteRank(rank, std::move(needs));
  }
  return std::move(builder).Finish(matching, families);
}

}  // namespace rdmad::plan
