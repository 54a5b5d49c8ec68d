#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/box.h"

namespace rdmad::test {

inline constexpr int kRanksOfNode = 8;

// The tensors of a mixture of experts with Kimi K2's shapes, without their data: FP8 matrices with
// an F32 scale for each block of 128 by 128. Its first layer is dense. At the default size it has
// about 140,000 tensors and 1.03T parameters.
class MoeModel {
 public:
  struct Size {
    int layers = 61;
    int experts = 384;
  };

  struct Tensor {
    std::string name;
    DType dtype;
    Dims shape;
    int layer;
    std::optional<int> expert;
    std::optional<size_t> parallel_dimension;  // The one that tensor parallelism cuts.
  };

  // The box that one rank has of a tensor, if any.
  using Sharding = absl::FunctionRef<std::optional<Box>(const Tensor&)>;

  explicit MoeModel(Size size);

  // The case with no experts: Qwen3-32B's shapes in BF16, which are 65.5 GB.
  static MoeModel Dense();

  const std::vector<Tensor>& tensors() const { return tensors_; }

  // Every tensor is cut on dimension 0, as torch.chunk does.
  static Box FullySharded(const Tensor& tensor, int rank, int ranks);

  // Matrices are cut by rows, but `o_proj` and `down_proj` by columns. Norms, routers and the
  // attention's low-rank inputs are replicated.
  static Box TensorParallel(const Tensor& tensor, int rank, int ranks);

  // A rank has its share of each layer's experts, whole, and all that is not an expert.
  std::optional<Box> ExpertParallel(const Tensor& tensor, int rank, int ranks) const;

  // Consecutive groups of ranks each have some of the layers, and are expert-parallel within.
  std::optional<Box> Pipelined(const Tensor& tensor, int rank, int ranks, int stages) const;

  // A v1::Layout.
  std::string Serialise(Sharding sharding) const;
  uint64_t CountBytes(Sharding sharding) const;

 private:
  explicit MoeModel(std::vector<Tensor> dense) : size_{64, 0}, tensors_(std::move(dense)) {}

  void AddLayer(int layer);
  void AddMlp(const std::string& prefix, int64_t width, int layer, std::optional<int> expert);
  void AddMatrix(Tensor matrix);

  const Size size_;
  std::vector<Tensor> tensors_;
};

}  // namespace rdmad::test
