#include "client/push/cut_parts.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "client/push/fp8_pass.h"
#include "client/tensors/copies.h"
#include "client/tensors/fp8_shards.h"
#include "common/status.h"
#include "kernels/fp8_layout.h"

namespace rdmad::push {
namespace {

using tensors::LocalShard;

uint64_t SourceBytes(const LocalShard& source) { return ByteCount(*source.cast_from, source.box); }

// Points `field` of each matrix at its own range of `array`, which has one element for each block.
template <typename T>
void DealOut(T* array, T* Fp8Op::* field, std::vector<Fp8Op>& matrices) {
  for (Fp8Op& op : matrices) {
    op.*field = std::exchange(array, array + (op.BlockRows() * op.BlockColumns()));
    op.blocks_stride = op.BlockColumns();
  }
}

// Adds the copy of the part's scales to `copies`. A scale is pushed by the shard that holds the
// first element under it.
absl::Status AddOwnScales(const CutParts::Part& part, float* scales,
                          absl::Span<const PartWriter::Location> locations,
                          tensors::Copies& copies) {
  const Fp8Scale kind = *part.source.fp8;
  const std::optional<Box> own = tensors::FindOwnScales(kind, part.source.box);
  if (!own || own->Elements() == 0) return absl::OkStatus();
  const Box held = *tensors::FindOwnScales(kind, part.weight_box);
  const PartWriter::Location& target = locations[part.weight + 1];
  RDMAD_ASSIGN_OR_RETURN(CopyOp op,
                         PlanCopy(DType::kF32, *own, {reinterpret_cast<std::byte*>(scales), *own},
                                  {target.data, held}));
  copies.Add(std::move(op), {}, target.place);
  return absl::OkStatus();
}

}  // namespace

CutParts::CutParts(absl::Span<const LocalShard> shards) {
  for (size_t i = 0; i < shards.size(); ++i) {
    const LocalShard& shard = shards[i];
    if (!tensors::SharesScales(shard)) continue;
    if (shard.fp8 == Fp8Scale::kPerTensor) {
      parts_.push_back({shard, i, shard.box, 1});
      continue;
    }
    for (const Box& box : ListCutBlocks(shard.global_shape, shard.box, kMostGivenScales)) {
      parts_.push_back(
          {shard.Part(box), i, shard.box, static_cast<size_t>(BlocksOf(box).Elements())});
    }
  }
}

absl::Status CutParts::Keep(ThreadPool& threads) {
  tensors::Copies copies;
  for (Part& part : parts_) {
    LocalShard& source = part.source;
    std::byte* dense =
        kept_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(SourceBytes(source))).get();
    RDMAD_ASSIGN_OR_RETURN(
        CopyOp op, PlanCopy(*source.cast_from, source.box, source.view(), {dense, source.box}));
    copies.Add(std::move(op), source.place, {});
    source.data = dense;
    source.strides.clear();
    source.place = {};
  }
  return copies.Run(threads);
}

void CutParts::Append(CutParts later, size_t first_index) {
  for (Part& part : later.parts_) part.weight += first_index;
  std::ranges::move(later.parts_, std::back_inserter(parts_));
  std::ranges::move(later.kept_, std::back_inserter(kept_));
}

bool CutParts::Repeats(const CutParts& earlier, absl::Span<const size_t> indexes) const {
  return std::ranges::all_of(parts_, [&](const Part& part) {
    const auto is_same = [&ours = part.source](const Part& other) {
      const LocalShard& theirs = other.source;
      return theirs.box == ours.box && theirs.cast_from == ours.cast_from &&
             std::memcmp(theirs.data, ours.data, SourceBytes(ours)) == 0;
    };
    return std::ranges::any_of(
        std::ranges::equal_range(earlier.parts_, indexes[part.weight], {}, &Part::weight), is_same);
  });
}

absl::StatusOr<std::vector<uint32_t>> CutParts::Measure(ThreadPool& threads) const {
  size_t count = 0;
  for (const Part& part : parts_) count += part.scale_count;
  std::vector<uint32_t> maxima(count);

  Fp8Pass pass;
  for (uint32_t* next = maxima.data(); const Part& part : parts_) {
    const LocalShard& source = part.source;
    std::vector<Fp8Op> matrices = ListMatrices(*source.cast_from, source.view());
    const bool by_block = source.fp8 == Fp8Scale::kPerBlock;
    if (by_block) DealOut(next, &Fp8Op::maxima, matrices);
    pass.Add(matrices, source.place, source.place, by_block ? nullptr : next);
    next += part.scale_count;
  }
  RDMAD_RETURN_IF_ERROR(pass.Run(threads));

  for (const uint32_t* next = maxima.data(); const Part& part : parts_) {
    RDMAD_RETURN_IF_ERROR(
        CheckFinite(part.source, *std::max_element(next, next + part.scale_count)));
    next += part.scale_count;
  }
  return maxima;
}

absl::Status CutParts::Write(absl::Span<const uint32_t> maxima,
                             absl::Span<const PartWriter::Location> locations,
                             ThreadPool& threads) const {
  std::vector<float> scales(maxima.size());
  std::ranges::transform(maxima, scales.begin(), Fp8ScaleFor);

  Fp8Pass pass;
  tensors::Copies copies;
  for (float* next = scales.data(); const Part& part : parts_) {
    const LocalShard& source = part.source;
    const PartWriter::Location& values = locations[part.weight];
    std::vector<Fp8Op> matrices = ListMatrices(*source.cast_from, source.view());
    AimAtValues(matrices, source.box, part.weight_box, values.data);
    if (source.fp8 == Fp8Scale::kPerBlock) {
      DealOut<const float>(next, &Fp8Op::given_scales, matrices);
    } else {
      for (Fp8Op& op : matrices) op.scale = *next;
    }
    pass.Add(matrices, source.place, values.place);
    RDMAD_RETURN_IF_ERROR(AddOwnScales(part, next, locations, copies));
    next += part.scale_count;
  }
  RDMAD_RETURN_IF_ERROR(pass.Run(threads));
  return copies.Run(threads);
}

}  // namespace rdmad::push
