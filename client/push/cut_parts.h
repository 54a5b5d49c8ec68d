#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "client/push/part_writer.h"
#include "client/tensors/local_shards.h"

namespace rdmad::push {

// The boxes of a push's FP8 weights whose scales also cover other shards, because a shard boundary
// cuts through a block. A Quantiser leaves gaps for these boxes. Each rank measures its own, the
// ranks pool their maxima, and then Write fills the gaps.
class CutParts {
 public:
  // A box of the caller's values, all of whose scales are shared with other shards.
  struct Part {
    tensors::LocalShard source;
    size_t weight = 0;  // The index of the box's shard among all the push's shards.
    Box weight_box;
    size_t scale_count = 0;
  };

  CutParts() = default;

  // Finds the cut boxes of `shards`. Refers to the shards' memory until Keep is called.
  explicit CutParts(absl::Span<const tensors::LocalShard> shards);

  bool empty() const { return parts_.empty(); }
  const std::vector<Part>& parts() const { return parts_; }

  // Copies the unquantised values to this process's host memory. The shards may then change.
  absl::Status Keep(ThreadPool& threads);

  // Adds the parts of `later`, whose shards are numbered from `first_index` in the push.
  void Append(CutParts later, size_t first_index);

  // Returns whether these values equal those that `earlier` has for the shards at `indexes`. Keep
  // must have been called on both objects.
  bool Repeats(const CutParts& earlier, absl::Span<const size_t> indexes) const;

  // Returns the largest magnitude under each scale, part after part. Fails if a value is not
  // finite.
  absl::StatusOr<std::vector<uint32_t>> Measure(ThreadPool& threads) const;

  // Writes the quantised values, and the scales that this rank pushes. `maxima` are in Measure's
  // order, but pooled over all ranks. `locations` has an entry for each of the push's shards.
  absl::Status Write(absl::Span<const uint32_t> maxima,
                     absl::Span<const PartWriter::Location> locations, ThreadPool& threads) const;

 private:
  std::vector<Part> parts_;  // Sorted by `weight`.
  std::vector<std::unique_ptr<std::byte[]>> kept_;
};

}  // namespace rdmad::push
