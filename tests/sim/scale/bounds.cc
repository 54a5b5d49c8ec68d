#include "tests/sim/scale/bounds.h"

#include <algorithm>
#include <optional>

namespace rdmad::test {
namespace {

// In these layouts, two ranks' boxes are equal or disjoint.
uint64_t CountWantedBytes(const MoeJob& job, int node) {
  uint64_t bytes = 0;
  std::vector<Box> boxes;
  for (const MoeModel::Tensor& tensor : job.model.tensors()) {
    boxes.clear();
    for (int rank = node * kRanksOfNode; rank < (node + 1) * kRanksOfNode; ++rank) {
      const std::optional<Box> box = job.Reader(rank)(tensor);
      if (!box || std::ranges::count(boxes, *box) > 0) continue;
      bytes += ByteCount(tensor.dtype, boxes.emplace_back(*box));
    }
  }
  return bytes;
}

}  // namespace

Bounds Bounds::Of(const MoeJob& job, const Hardware& hardware) {
  Bounds bounds;
  for (const MoeModel::Tensor& tensor : job.model.tensors()) {
    bounds.model_bytes += ByteCount(tensor.dtype, Box::Whole(tensor.shape));
  }
  for (int node = 0; node < job.readers / kRanksOfNode; ++node) {
    bounds.wanted_bytes.push_back(CountWantedBytes(job, node));
  }

  const double holders = static_cast<double>(job.trainers) / kRanksOfNode;
  const double sent = static_cast<double>(bounds.model_bytes) / holders;
  const auto received = static_cast<double>(std::ranges::max(bounds.wanted_bytes));
  bounds.link_seconds = std::max(sent, received) / (hardware.rails * hardware.rail_speed);
  return bounds;
}

}  // namespace rdmad::test
