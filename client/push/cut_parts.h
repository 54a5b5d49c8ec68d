#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "client/push/part_writer.h"
#include "client/tensors/local_shards.h"

namespace rdmad::push {

// The parts of a push's FP8 weights that share their scales with other shards. A Quantiser leaves
// gaps for them. They are measured, the ranks pool their maxima, and then the gaps are filled.
class CutParts {
 public:
  // The caller's values, in a box that shares every scale that it touches.
  struct Part {
    tensors::LocalShard source;
    size_t weight = 0;  // The index of its shard among all of the push's.
    Box weight_box;
    size_t scale_count = 0;
  };

  CutParts() = default;

  // Of those shards, whose memory it refers to.
  explicit CutParts(absl::Span<const tensors::LocalShard> shards);

  bool empty() const { return parts_.empty(); }
  const std::vector<Part>& parts() const { return parts_; }

  // Copies the values, as they are, into this process's host memory. The shards may then change.
  absl::Status Keep(ThreadPool& threads);

  // Takes the parts of shards that come in the push from `first_index` on.
  void Append(CutParts later, size_t first_index);

  // Whether these are the values that `earlier` has for the shards at those indexes. Both are kept.
  bool Repeats(const CutParts& earlier, absl::Span<const size_t> indexes) const;

  // Returns the largest magnitude under each scale, part after part. One that is not finite is an
  // error.
  absl::StatusOr<std::vector<uint32_t>> Measure(ThreadPool& threads) const;

  // Writes the values, and the scales that are this rank's to push. `maxima` are as from Measure,
  // but over all ranks. `locations` are of all the push's shards.
  absl::Status Write(absl::Span<const uint32_t> maxima,
                     absl::Span<const PartWriter::Location> locations, ThreadPool& threads) const;

 private:
  std::vector<Part> parts_;  // By weight.
  std::vector<std::unique_ptr<std::byte[]>> kept_;
};

}  // namespace rdmad::push
