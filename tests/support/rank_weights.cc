#include "tests/support/rank_weights.h"

#include "absl/strings/str_cat.h"
#include "kernels/box.h"

namespace rdmad::test {
namespace {

// A tensor's values at one step. Each element changes every `one_in` steps, in a phase of its own.
class Values {
 public:
  Values(uint64_t step, uint32_t one_in)
      : rounds_(one_in == 0 ? 0 : static_cast<uint32_t>(step / one_in)),
        phases_done_(one_in == 0 ? 0 : static_cast<uint32_t>((step % one_in << 32U) / one_in)) {}

  uint16_t At(uint32_t index) const {
    const uint32_t hash = index * 2654435761U;
    const uint32_t phase = (hash ^ (hash >> 15U)) * 0x2C1B3C6DU;
    const uint32_t changes = rounds_ + (phase < phases_done_ ? 1 : 0);
    return static_cast<uint16_t>((hash >> 16U) ^ (changes % 256 * 0x0101));
  }

 private:
  uint32_t rounds_;
  uint32_t phases_done_;
};

}  // namespace

std::vector<TensorPlan> Qwen3Layers(bool tensor_parallel, int layers) {
  const std::optional<int> norm = tensor_parallel ? std::nullopt : std::optional(0);
  const int inward = tensor_parallel ? 1 : 0;
  std::vector<TensorPlan> model;
  const std::vector<TensorPlan> layer = {{"input_layernorm", {1024}, norm},
                                         {"self_attn.q_proj", {2048, 1024}},
                                         {"self_attn.k_proj", {1024, 1024}},
                                         {"self_attn.v_proj", {1024, 1024}},
                                         {"self_attn.o_proj", {1024, 2048}, inward},
                                         {"self_attn.q_norm", {128}, norm},
                                         {"self_attn.k_norm", {128}, norm},
                                         {"post_attention_layernorm", {1024}, norm},
                                         {"mlp.gate_proj", {3072, 1024}},
                                         {"mlp.up_proj", {3072, 1024}},
                                         {"mlp.down_proj", {1024, 3072}, inward}};
  for (int i = 0; i < layers; ++i) {
    for (TensorPlan tensor : layer) {
      tensor.name = absl::StrCat("model.layers.", i, ".", tensor.name, ".weight");
      model.push_back(std::move(tensor));
    }
  }
  return model;
}

std::vector<TensorPlan> Qwen3(bool tensor_parallel) {
  std::vector<TensorPlan> model = Qwen3Layers(tensor_parallel, 28);
  model.insert(model.begin(), {{"model.embed_tokens.weight", {151'936, 1024}},
                               {"model.norm.weight", {1024}, model.front().cut}});
  return model;
}

std::vector<TensorPlan> SmallModel(int64_t rows, int matrix_cut) {
  return {{"up", {rows, 256}}, {"down", {rows, 256}, matrix_cut}, {"norm", {255}, std::nullopt}};
}

RankWeights::RankWeights(const std::vector<TensorPlan>& model, int rank, int world_size) {
  for (const auto& [name, shape, cut, change_one_in] : model) {
    change_one_in_.push_back(change_one_in);
    Box box = Box::Whole(shape);
    if (cut) {
      const Interval share = Chunk(shape[*cut], world_size, rank);
      box.offset[*cut] = share.offset;
      box.extent[*cut] = share.extent;
    }
    shards_.push_back({.name = name,
                       .dtype = DType::kBF16,
                       .data = memory_.emplace_back(box.Elements()).data(),
                       .shape = {box.extent.begin(), box.extent.end()},
                       .global_shape = shape,
                       .offset = {box.offset.begin(), box.offset.end()}});
  }
}

template <typename Visit>
void RankWeights::ForEachRow(Visit visit) const {
  uint32_t salt = 0;
  for (auto one_in = change_one_in_.begin(); const Shard& shard : shards_) {
    salt += 0x9E3779B9U;
    const bool matrix = shard.shape.size() == 2;
    for (int64_t row = 0; row < (matrix ? shard.shape[0] : 1); ++row) {
      const int64_t first =
          ((matrix ? shard.offset[0] + row : 0) * shard.global_shape.back()) + shard.offset.back();
      visit(static_cast<uint16_t*>(shard.data) + (row * shard.shape.back()),
            static_cast<uint32_t>(shard.shape.back()), salt + static_cast<uint32_t>(first),
            *one_in);
    }
    ++one_in;
  }
}

RankWeights& RankWeights::Fill(uint64_t step) {
  ForEachRow([step](uint16_t* row, uint32_t count, uint32_t first, uint32_t one_in) {
    const Values values(step, one_in);
    for (uint32_t i = 0; i < count; ++i) row[i] = values.At(first + i);
  });
  return *this;
}

bool RankWeights::Holds(uint64_t step) const {
  unsigned differences = 0;
  ForEachRow(
      [step, &differences](const uint16_t* row, uint32_t count, uint32_t first, uint32_t one_in) {
        const Values values(step, one_in);
        for (uint32_t i = 0; i < count; ++i)
          differences |= static_cast<unsigned>(row[i] ^ values.At(first + i));
      });
  return differences == 0;
}

uint64_t RankWeights::size_bytes() const {
  uint64_t total = 0;
  for (const std::vector<uint16_t>& values : memory_) total += values.size() * sizeof(uint16_t);
  return total;
}

}  // namespace rdmad::test
