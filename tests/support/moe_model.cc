#include "tests/support/moe_model.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/check.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::test {
namespace {

constexpr int64_t kHidden = 7168;
constexpr int64_t kVocabulary = 163'840;
constexpr int64_t kHeads = 64;
constexpr int64_t kDenseWidth = 18'432;
constexpr int64_t kExpertWidth = 2048;
constexpr int64_t kScaleBlock = 128;

Box CutOn(const Dims& shape, size_t dimension, int rank, int ranks) {
  Box box = Box::Whole(shape);
  const Interval share = Chunk(shape[dimension], ranks, rank);
  box.offset[dimension] = share.offset;
  box.extent[dimension] = share.extent;
  return box;
}

}  // namespace

MoeModel::MoeModel(Size size) : size_(size) {
  const int last = size.layers - 1;
  tensors_.push_back({"model.embed_tokens.weight", DType::kBF16, {kVocabulary, kHidden}, 0, {}, 0});
  for (int layer = 0; layer <= last; ++layer) AddLayer(layer);
  tensors_.push_back({"model.norm.weight", DType::kBF16, {kHidden}, last});
  tensors_.push_back({"lm_head.weight", DType::kBF16, {kVocabulary, kHidden}, last, {}, 0});
}

MoeModel MoeModel::Dense() {
  constexpr int64_t kWidth = 5120;
  std::vector<Tensor> tensors;
  for (int layer = 0; layer < 64; ++layer) {
    const auto add = [&](const char* name, Dims shape, std::optional<size_t> dimension) {
      tensors.push_back({absl::StrCat("model.layers.", layer, ".", name, ".weight"),
                         DType::kBF16,
                         std::move(shape),
                         layer,
                         {},
                         dimension});
    };
    add("input_layernorm", {kWidth}, {});
    add("self_attn.q_proj", {8192, kWidth}, 0);
    add("self_attn.k_proj", {1024, kWidth}, 0);
    add("self_attn.v_proj", {1024, kWidth}, 0);
    add("self_attn.o_proj", {kWidth, 8192}, 1);
    add("self_attn.q_norm", {128}, {});
    add("self_attn.k_norm", {128}, {});
    add("post_attention_layernorm", {kWidth}, {});
    add("mlp.gate_proj", {25'600, kWidth}, 0);
    add("mlp.up_proj", {25'600, kWidth}, 0);
    add("mlp.down_proj", {kWidth, 25'600}, 1);
  }
  tensors.push_back({"model.norm.weight", DType::kBF16, {kWidth}, 63});
  for (const char* name : {"model.embed_tokens.weight", "lm_head.weight"}) {
    tensors.push_back({name, DType::kBF16, {151'936, kWidth}, 63, {}, 0});
  }
  return MoeModel(std::move(tensors));
}

void MoeModel::AddLayer(int layer) {
  const std::string prefix = absl::StrCat("model.layers.", layer, ".");
  const auto add = [&](const char* name, DType dtype, Dims shape) {
    tensors_.push_back({prefix + name, dtype, std::move(shape), layer});
  };
  const auto add_attention = [&](const char* name, Dims shape, std::optional<size_t> dimension) {
    AddMatrix(
        {absl::StrCat(prefix, "self_attn.", name), {}, std::move(shape), layer, {}, dimension});
  };
  add("input_layernorm.weight", DType::kBF16, {kHidden});
  add_attention("q_a_proj", {1536, kHidden}, {});
  add("self_attn.q_a_layernorm.weight", DType::kBF16, {1536});
  add_attention("q_b_proj", {kHeads * 192, 1536}, 0);
  add_attention("kv_a_proj_with_mqa", {576, kHidden}, {});
  add("self_attn.kv_a_layernorm.weight", DType::kBF16, {512});
  add_attention("kv_b_proj", {kHeads * 256, 512}, 0);
  add_attention("o_proj", {kHidden, kHeads * 128}, 1);
  add("post_attention_layernorm.weight", DType::kBF16, {kHidden});
  if (layer == 0) return AddMlp(prefix + "mlp.", kDenseWidth, layer, {});

  add("mlp.gate.weight", DType::kBF16, {size_.experts, kHidden});
  add("mlp.gate.e_score_correction_bias", DType::kF32, {size_.experts});
  AddMlp(prefix + "mlp.shared_experts.", kExpertWidth, layer, {});
  for (int expert = 0; expert < size_.experts; ++expert) {
    AddMlp(absl::StrCat(prefix, "mlp.experts.", expert, "."), kExpertWidth, layer, expert);
  }
}

void MoeModel::AddMlp(const std::string& prefix, int64_t width, int layer,
                      std::optional<int> expert) {
  AddMatrix({prefix + "gate_proj", {}, {width, kHidden}, layer, expert, 0});
  AddMatrix({prefix + "up_proj", {}, {width, kHidden}, layer, expert, 0});
  AddMatrix({prefix + "down_proj", {}, {kHidden, width}, layer, expert, 1});
}

void MoeModel::AddMatrix(Tensor matrix) {
  matrix.name += ".weight";
  matrix.dtype = DType::kF8E4M3;
  tensors_.push_back(matrix);
  matrix.name += "_scale_inv";
  matrix.dtype = DType::kF32;
  for (int64_t& size : matrix.shape) size = (size + kScaleBlock - 1) / kScaleBlock;
  tensors_.push_back(std::move(matrix));
}

Box MoeModel::FullySharded(const Tensor& tensor, int rank, int ranks) {
  return CutOn(tensor.shape, 0, rank, ranks);
}

Box MoeModel::TensorParallel(const Tensor& tensor, int rank, int ranks) {
  if (!tensor.parallel_dimension) return Box::Whole(tensor.shape);
  return CutOn(tensor.shape, *tensor.parallel_dimension, rank, ranks);
}

std::optional<Box> MoeModel::ExpertParallel(const Tensor& tensor, int rank, int ranks) const {
  if (tensor.expert && *tensor.expert * ranks / size_.experts != rank) return std::nullopt;
  return Box::Whole(tensor.shape);
}

std::optional<Box> MoeModel::Pipelined(const Tensor& tensor, int rank, int ranks,
                                       int stages) const {
  const int width = ranks / stages;
  if (tensor.layer * stages / size_.layers != rank / width) return std::nullopt;
  return ExpertParallel(tensor, rank % width, width);
}

std::string MoeModel::Serialise(Sharding sharding) const {
  std::string bytes;
  v1::Layout layout;
  for (const Tensor& tensor : tensors_) {
    const std::optional<Box> box = sharding(tensor);
    if (!box) continue;
    v1::Shard& shard = *layout.add_shards();
    shard.mutable_tensor()->set_name(tensor.name);
    shard.mutable_tensor()->set_dtype(std::string(DTypeName(tensor.dtype)));
    shard.mutable_tensor()->mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    WriteBox(*box, *shard.mutable_box());
    RDMAD_CHECK(layout.AppendToString(&bytes));
    layout.Clear();
  }
  return bytes;
}

uint64_t MoeModel::CountBytes(Sharding sharding) const {
  uint64_t bytes = 0;
  for (const Tensor& tensor : tensors_) {
    if (const std::optional<Box> box = sharding(tensor)) bytes += ByteCount(tensor.dtype, *box);
  }
  return bytes;
}

}  // namespace rdmad::test
