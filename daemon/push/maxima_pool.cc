#include "daemon/push/maxima_pool.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "kernels/checksum.h"
#include "kernels/fp8_bits.h"
#include "kernels/fp8_layout.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::push {
namespace {

// Upper bounds on the memory that these take in a pool, not counting a tensor's name.
constexpr uint64_t kBytesPerPooledScale = 16;
constexpr uint64_t kBytesPerPooledEntry = 256;
constexpr uint64_t kBytesPerPooledDimension = 16;

int64_t CountScales(const CutBox& cut, const Box& box) {
  return cut.one_scale ? 1 : BlocksOf(box).Elements();
}

uint64_t MeasureBox(const CutBox& cut) {
  return kBytesPerPooledEntry + (kBytesPerPooledDimension * cut.shape.size());
}

uint64_t MeasureTensor(const CutBox& cut) {
  return MeasureBox(cut) + cut.name.size() +
         (kBytesPerPooledScale * CountScales(cut, Box::Whole(cut.shape)));
}

absl::Status CheckCutBox(const CutBox& cut) {
  RDMAD_RETURN_IF_ERROR(CheckShape(DType::kF8E4M3, cut.shape));
  RDMAD_RETURN_IF_ERROR(CheckBox(DType::kF8E4M3, cut.shape, cut.box));
  if (cut.shape.size() < 2 || cut.box.Elements() == 0) {
    return InvalidArgument("box %s has no FP8 scale; leave it out", cut.box.ToString());
  }
  if (std::cmp_not_equal(cut.maxima.size(), CountScales(cut, cut.box))) {
    return InvalidArgument("box %s has %d maxima; give %d", cut.box.ToString(), cut.maxima.size(),
                           CountScales(cut, cut.box));
  }
  if (std::ranges::max(cut.maxima) >= F32Bits::kInfinity) {
    return InvalidArgument("box %s has a maximum that is negative or not finite; give magnitudes",
                           cut.box.ToString());
  }
  return absl::OkStatus();
}

// How many rows or columns of a block the box holds. A box that reaches the tensor's edge counts as
// reaching the block's edge, so that all blocks have the same size.
int64_t CountHeld(const CutBox& cut, size_t d, int64_t block) {
  const int64_t block_end = (block + 1) * kFp8BlockSide;
  const int64_t end = cut.box.end(d) == cut.shape[d] ? block_end : cut.box.end(d);
  return std::min(end, block_end) - std::max(cut.box.offset[d], block * kFp8BlockSide);
}

// Calls `visit(index, elements)`, in order, for each scale that covers elements of the box.
template <typename Visit>
void VisitScales(const CutBox& cut, Visit visit) {
  if (cut.one_scale) return visit(0, cut.box.Elements());
  const Box all = BlocksOf(Box::Whole(cut.shape));
  const Box own = BlocksOf(cut.box);
  const size_t d = own.dimensions() - 2;
  for (const int64_t start : ListMatrixStarts(own, all)) {
    for (int64_t row = 0; row < own.extent[d]; ++row) {
      const int64_t height = CountHeld(cut, d, own.offset[d] + row);
      for (int64_t column = 0; column < own.extent[d + 1]; ++column) {
        visit(start + (row * all.extent[d + 1]) + column,
              height * CountHeld(cut, d + 1, own.offset[d + 1] + column));
      }
    }
  }
}

// The elements of the `index`th block that the box touches.
Box FindBlock(const CutBox& cut, int64_t index) {
  Box block = BlocksOf(cut.box);
  for (size_t d = block.dimensions(); d-- > 0;) {
    const int64_t side = d + 2 < block.dimensions() ? 1 : kFp8BlockSide;
    block.offset[d] = (block.offset[d] + (index % block.extent[d])) * side;
    index /= block.extent[d];
    block.extent[d] = std::min(side, cut.shape[d] - block.offset[d]);
  }
  return block;
}

std::string DescribeScaling(DimsView shape, bool one_scale) {
  return FormatShape(shape) + (one_scale ? " with one scale" : " with block scales");
}

}  // namespace

absl::StatusOr<std::vector<CutBox>> CutBox::ParseAll(const std::string& bytes) {
  google::protobuf::Arena arena;
  v1::CutBoxes& message = *v1::CutBoxes::default_instance().New(&arena);
  if (!message.ParseFromString(bytes)) return InvalidArgument("the cut boxes are malformed");
  std::vector<CutBox> boxes;
  boxes.reserve(message.boxes_size());
  for (const v1::CutBox& given : message.boxes()) {
    const CutBox& cut =
        boxes.emplace_back(CutBox{.name = given.name(),
                                  .shape = ToDims(given.shape()),
                                  .box = ReadBox(given),
                                  .one_scale = given.one_scale(),
                                  .maxima = {given.maxima().begin(), given.maxima().end()}});
    if (const absl::Status valid = CheckCutBox(cut); !valid.ok()) {
      return WithContext(valid, "tensor " + Quote(cut.name));
    }
  }
  return boxes;
}

bool MaximaPool::Question::IsSettled() {
  while (settled_ < cells_.size() && cells_[settled_]->lacking == 0) ++settled_;
  return settled_ == cells_.size();
}

std::vector<uint32_t> MaximaPool::Question::Answer() const {
  std::vector<uint32_t> maxima(cells_.size());
  std::ranges::transform(cells_, maxima.begin(), &Cell::largest);
  return maxima;
}

std::string MaximaPool::Question::DescribeLack() const {
  auto cut = boxes_.begin();
  size_t index = settled_;
  for (; index >= cut->maxima.size(); ++cut) index -= cut->maxima.size();
  if (cut->one_scale) return "the rest of tensor " + Quote(cut->name);
  return absl::StrFormat("the rest of block %s of tensor %s",
                         FindBlock(*cut, static_cast<int64_t>(index)).ToString(), Quote(cut->name));
}

uint64_t MaximaPool::MeasureGrowth(const std::vector<CutBox>& boxes) const {
  absl::flat_hash_set<absl::string_view> added;
  uint64_t bytes = 0;
  for (const CutBox& cut : boxes) {
    bytes += MeasureBox(cut);
    if (!tensors_.contains(cut.name) && added.insert(cut.name).second) bytes += MeasureTensor(cut);
    if (bytes > kMaxLayoutBytes) break;  // Too much for any node. Stop before the sum can wrap.
  }
  return bytes;
}

absl::StatusOr<MaximaPool::Question> MaximaPool::Add(int rank, uint64_t push,
                                                     std::vector<CutBox> boxes) {
  // An earlier push of this rank may already have affected other ranks' scales.
  if (pushes_.try_emplace(rank, push).first->second != push) {
    return InvalidArgument("rank %d was pushed twice; give each process its own", rank);
  }
  Question question;
  for (const CutBox& cut : boxes) {
    if (const absl::Status added = AddBox(rank, cut, question.cells_); !added.ok()) {
      return WithContext(added, "tensor " + Quote(cut.name));
    }
  }
  question.boxes_ = std::move(boxes);
  return question;
}

absl::StatusOr<MaximaPool::Tensor*> MaximaPool::FindOrAdd(int rank, const CutBox& cut) {
  static_assert(sizeof(Cell) == kBytesPerPooledScale);
  const auto [entry, is_new] = tensors_.try_emplace(cut.name);
  Tensor& tensor = entry->second;
  if (is_new) {
    const Box whole = Box::Whole(cut.shape);
    tensor = {.first_rank = rank, .shape = cut.shape, .one_scale = cut.one_scale};
    tensor.cells.assign(CountScales(cut, whole),
                        {cut.one_scale ? whole.Elements() : kFp8BlockSide * kFp8BlockSide});
    size_bytes_ += MeasureTensor(cut);
  }
  if (tensor.shape == cut.shape && tensor.one_scale == cut.one_scale) return &tensor;
  return InvalidArgument(
      "it is %s on rank %d but %s on rank %d; give every shard the same global shape and fp8",
      DescribeScaling(tensor.shape, tensor.one_scale), tensor.first_rank,
      DescribeScaling(cut.shape, cut.one_scale), rank);
}

absl::Status MaximaPool::AddBox(int rank, const CutBox& cut, std::vector<const Cell*>& cells) {
  RDMAD_ASSIGN_OR_RETURN(Tensor* const tensor, FindOrAdd(rank, cut));
  const uint64_t checksum = Checksum(std::as_bytes(std::span(cut.maxima)));
  const auto [giver, is_new] = tensor->givers.try_emplace(cut.box, Giver{rank, checksum});
  if (giver->second.checksum != checksum) {
    return InvalidArgument(
        "ranks %d and %d both pushed box %s, with different values. If they hold different shards, "
        "give each its offset and the global shape",
        giver->second.rank, rank, cut.box.ToString());
  }
  if (is_new) size_bytes_ += MeasureBox(cut);
  const uint32_t* maximum = cut.maxima.data();
  VisitScales(cut, [&, counts = is_new](int64_t index, int64_t elements) {
    Cell& cell = tensor->cells[index];
    cell.largest = std::max(cell.largest, *maximum++);
    cells.push_back(&cell);
    if (!counts || cell.lacking == 0) return;
    cell.lacking -= std::min(cell.lacking, elements);
    if (cell.lacking == 0) ++settled_scales_;
  });
  return absl::OkStatus();
}

}  // namespace rdmad::push
