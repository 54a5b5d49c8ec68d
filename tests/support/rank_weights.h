#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rdmad/client.h"

namespace rdmad::test {

// A bf16 matrix or vector, and the dimension on which ranks cut it. None means replicated.
struct TensorPlan {
  std::string name;
  std::vector<int64_t> shape;
  std::optional<int> cut = 0;
  uint32_t change_one_in = 1;  // Of its elements, at random places, at each step. Zero is frozen.
};

// Two matrices of `rows` by 256 and a vector. `matrix_cut` is for the second matrix.
std::vector<TensorPlan> SmallModel(int64_t rows, int matrix_cut = 0);

// Qwen3-0.6B, cut on dimension 0 as a trainer does, or as an inference server does.
std::vector<TensorPlan> Qwen3(bool tensor_parallel);
// Any number of its layers, of 31 MB each.
std::vector<TensorPlan> Qwen3Layers(bool tensor_parallel, int layers);

// One rank's share of a model whose every value is a known function of its place and the step, so
// that any rank can check what it got. Both bytes of an element change when it does.
class RankWeights {
 public:
  explicit RankWeights(const std::vector<TensorPlan>& model, int rank = 0, int world_size = 1);

  RankWeights& Fill(uint64_t step);
  bool Holds(uint64_t step) const;

  const std::vector<Shard>& shards() const { return shards_; }
  uint64_t size_bytes() const;

 private:
  // Calls `visit(row, count, first_index, change_one_in)` for each row of each shard.
  template <typename Visit>
  void ForEachRow(Visit visit) const;

  std::vector<std::vector<uint16_t>> memory_;
  std::vector<Shard> shards_;
  std::vector<uint32_t> change_one_in_;
};

}  // namespace rdmad::test
