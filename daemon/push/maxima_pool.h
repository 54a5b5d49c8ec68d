#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "kernels/box.h"

namespace rdmad::push {

// A v1::CutBox, validated.
struct CutBox {
  // `bytes` are a v1::CutBoxes.
  static absl::StatusOr<std::vector<CutBox>> ParseAll(const std::string& bytes);

  std::string name;
  Dims shape;
  Box box;
  bool one_scale = false;
  std::vector<uint32_t> maxima;
};

// The largest magnitude under each FP8 scale that several shards of one attempt share.
//
// The pool knows no rank's layout. A scale is *settled* once the boxes added so far cover all its
// elements, so a rank waits only for the ranks that it shares a scale with.
class MaximaPool {
  struct Cell {
    int64_t lacking = 0;  // Elements that no box has covered yet.
    uint32_t largest = 0;
  };

 public:
  // The scales that one call of Add asked about. It must not outlive the pool.
  class Question {
   public:
    // Whether every scale is settled. A repeated call resumes at the first unsettled scale.
    bool IsSettled();

    // The maxima over all ranks, box after box. Requires IsSettled().
    std::vector<uint32_t> Answer() const;

    // Names the first unsettled scale. Requires that IsSettled() has returned false.
    std::string DescribeLack() const;

   private:
    friend class MaximaPool;

    std::vector<CutBox> boxes_;
    std::vector<const Cell*> cells_;  // One for each maximum of `boxes_`.
    size_t settled_ = 0;
  };

  // An upper bound on how much adding the boxes would add to size_bytes().
  uint64_t MeasureGrowth(const std::vector<CutBox>& boxes) const;

  // A box that was added before, by a replica or a repeated call, must have the same maxima. Other
  // overlaps are left for the commit to refuse. After an error, the attempt must not commit.
  absl::StatusOr<Question> Add(int rank, uint64_t push, std::vector<CutBox> boxes);

  uint64_t size_bytes() const { return size_bytes_; }
  uint64_t settled_scales() const { return settled_scales_; }

 private:
  struct Giver {
    int rank = 0;
    uint64_t checksum = 0;  // Of the maxima.
  };

  struct Tensor {
    int first_rank = 0;
    Dims shape;
    bool one_scale = false;
    std::vector<Cell> cells;  // One for each scale. Never resized.
    absl::flat_hash_map<Box, Giver> givers;
  };

  absl::StatusOr<Tensor*> FindOrAdd(int rank, const CutBox& cut);
  absl::Status AddBox(int rank, const CutBox& cut, std::vector<const Cell*>& cells);

  absl::flat_hash_map<std::string, Tensor> tensors_;
  absl::flat_hash_map<int, uint64_t> pushes_;  // By rank.
  uint64_t size_bytes_ = 0;
  uint64_t settled_scales_ = 0;
};

}  // namespace rdmad::push
