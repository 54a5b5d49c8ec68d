#include "daemon/plan/part_layout.h"

#include <optional>
#include <utility>

#include "common/check.h"
#include "common/status.h"
#include "daemon/base/limits.h"
#include "daemon/plan/layout_text.h"
#include "daemon/wire/peer.pb.h"
#include "kernels/fp8_layout.h"

namespace rdmad::plan {
namespace {

// Every way in which one axis of a row-major mesh can run through the ranks, likeliest first.
std::vector<DimensionRule> MeshAxes(int world_size) {
  std::vector<DimensionRule> axes;
  for (int chunks = world_size; chunks > 1; --chunks) {
    if (world_size % chunks != 0) continue;
    for (int step = 1; step <= world_size / chunks; ++step) {
      if (world_size / chunks % step == 0) axes.push_back({step, chunks});
    }
  }
  return axes;
}

// Guesses the rule that gives `held`. A wrong guess only costs a second layout, since the box at
// this rank is always right.
DimensionRule RuleFor(int64_t size, Interval held, int rank,
                      const std::vector<DimensionRule>& axes) {
  if (held.extent != size) {
    for (const DimensionRule& axis : axes) {
      if (axis.For(size, rank) == held) return axis;
    }
  }
  return {0, held.offset, held.extent};
}

// Guesses a rule for scales that are listed right after their weight. Scales are cut where the
// weight's blocks start, which seldom gives equal chunks.
std::optional<DimensionRule> RuleForScales(const PartLayout::Shard& weight,
                                           const TensorSpec& scales, size_t d) {
  const Dims& shape = weight.tensor.shape;
  if (!IsFp8Weight(weight.tensor.dtype) || d + 2 < shape.size() ||
      !AreBlockScales(shape, scales.shape) || weight.rules[d].ranks_per_step == 0) {
    return std::nullopt;
  }
  return DimensionRule{weight.rules[d].ranks_per_step, weight.rules[d].first, shape[d]};
}

bool IsValid(const DimensionRule& rule, int64_t size) {
  if (rule.ranks_per_step != 0) {
    return rule.ranks_per_step > 0 && rule.first > 0 && rule.first <= kMaxWorldSize &&
           rule.second >= 0 && rule.second <= kMaxTensorElements &&
           (rule.second == 0 || BlocksStartingIn(Interval{0, rule.second}).extent == size);
  }
  return rule.first >= 0 && rule.first <= size && rule.second >= 0 &&
         rule.second <= size - rule.first;
}

absl::StatusOr<PartLayout::Shard> ParseRules(const wire::PartLayout::Shard& entry) {
  PartLayout::Shard shard = {.per_rank = entry.per_rank()};
  RDMAD_ASSIGN_OR_RETURN(shard.tensor,
                         TensorSpec::Parse(entry.name(), entry.dtype(), ToDims(entry.shape())));
  if (entry.rules_size() != 3 * entry.shape_size()) return MalformedLayout();
  shard.rules.reserve(entry.shape().size());
  for (int d = 0; d < entry.shape_size(); ++d) {
    shard.rules.push_back({entry.rules(3 * d), entry.rules((3 * d) + 1), entry.rules((3 * d) + 2)});
    if (!IsValid(shard.rules.back(), entry.shape(d))) return MalformedLayout();
  }
  return shard;
}

std::string Serialise(const PartLayout& layout) {
  // Concatenated protobuf messages parse as one, so each shard is serialised by itself.
  std::string bytes;
  wire::PartLayout message;
  for (const PartLayout::Shard& shard : layout.shards) {
    wire::PartLayout::Shard& entry = *message.add_shards();
    entry.set_name(shard.tensor.name);
    entry.set_dtype(std::string(DTypeName(shard.tensor.dtype)));
    entry.mutable_shape()->Add(shard.tensor.shape.begin(), shard.tensor.shape.end());
    for (const DimensionRule& rule : shard.rules) {
      for (const int64_t field : {rule.ranks_per_step, rule.first, rule.second})
        entry.add_rules(field);
    }
    entry.set_per_rank(shard.per_rank);
    RDMAD_CHECK(message.AppendToString(&bytes));
    message.Clear();
  }
  for (const auto& [name, target] : layout.aliases) {
    wire::PartLayout::Alias& alias = *message.add_aliases();
    alias.set_name(name);
    alias.set_target(target);
  }
  RDMAD_CHECK(message.AppendToString(&bytes));
  return bytes;
}

}  // namespace

Interval DimensionRule::For(int64_t size, int rank) const {
  if (ranks_per_step == 0) return {first, second};
  const int64_t index = rank / ranks_per_step % first;
  return second == 0 ? Chunk(size, first, index) : BlocksStartingIn(Chunk(second, first, index));
}

Box PartLayout::Shard::BoxFor(int rank) const {
  Box box;
  for (size_t d = 0; d < rules.size(); ++d) {
    const Interval interval = rules[d].For(tensor.shape[d], rank);
    box.offset.push_back(interval.offset);
    box.extent.push_back(interval.extent);
  }
  return box;
}

PartLayoutRef PartLayout::Generalise(const Layout& layout, int rank, int world_size) {
  const std::vector<DimensionRule> axes = MeshAxes(world_size);
  auto part = std::make_shared<PartLayout>(PartLayout{.aliases = layout.aliases});
  part->shards.reserve(layout.shards.size());
  for (const auto& [tensor, box, per_rank] : layout.shards) {
    Shard shard = {.tensor = tensor, .per_rank = per_rank};
    for (size_t d = 0; d < box.dimensions(); ++d) {
      const Interval held = {box.offset[d], box.extent[d]};
      const std::optional<DimensionRule> guess =
          part->shards.empty() ? std::nullopt : RuleForScales(part->shards.back(), tensor, d);
      const bool fits = guess && guess->For(tensor.shape[d], rank) == held;
      shard.rules.push_back(fits ? *guess : RuleFor(tensor.shape[d], held, rank, axes));
    }
    part->shards.push_back(std::move(shard));
  }
  part->document = std::make_shared<Document>(Serialise(*part));
  return part;
}

absl::StatusOr<PartLayoutRef> PartLayout::Parse(DocumentRef document, const Workspace& workspace) {
  RDMAD_ASSIGN_OR_RETURN(const LayoutText text, LayoutText::Measure(document->bytes));
  RDMAD_ASSIGN_OR_RETURN(const auto room, workspace.Reserve(text.parsed_bytes, "a rank's layout"));
  auto part = std::make_shared<PartLayout>(PartLayout{.document = std::move(document)});
  part->shards.reserve(text.shards);
  wire::PartLayout message;
  for (const absl::string_view section : text.sections) {
    if (!message.ParseFromArray(section.data(), static_cast<int>(section.size()))) {
      return MalformedLayout();
    }
    for (const wire::PartLayout::Shard& entry : message.shards()) {
      RDMAD_ASSIGN_OR_RETURN(Shard shard, ParseRules(entry));
      part->shards.push_back(std::move(shard));
    }
    for (const wire::PartLayout::Alias& alias : message.aliases()) {
      RDMAD_RETURN_IF_ERROR(AddAlias(part->aliases, alias.name(), alias.target()));
    }
  }
  return part;
}

PartIndex::PartIndex(PartLayoutRef part_layout, int part_rank)
    : layout(std::move(part_layout)), rank(part_rank) {
  offsets_bytes.reserve(layout->shards.size());
  for (const PartLayout::Shard& shard : layout->shards) {
    offsets_bytes.push_back(RoundUp(size_bytes, kShardAlignmentBytes));
    size_bytes = offsets_bytes.back() + ByteCount(shard.tensor.dtype, shard.BoxFor(rank));
  }
}

}  // namespace rdmad::plan
