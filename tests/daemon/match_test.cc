// CURRENT: which of a version's tensors each wanted name gets, and what is refused.

#include "daemon/plan/match.h"

#include <string>
#include <vector>

#include "common/text.h"
#include "tests/daemon/layouts.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

using NameVector = std::vector<std::string>;

Layout Named(const NameVector& names, Aliases aliases = {}) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) tensors.push_back({name, DType::kF32, {4}});
  Layout layout = WholeTensors(tensors);
  layout.aliases = std::move(aliases);
  return layout;
}

Layout Lenient(Layout layout) {
  layout.skip_missing = true;
  return layout;
}

struct Got {
  NameVector names;  // Of the tensor that each shard gets, or "-".
  std::vector<uint32_t> borrowed;
  NameVector unread;
};

absl::StatusOr<Got> Get(const Layout& pushed, const Layout& wants) {
  const ManifestRef manifest = Must(BuildManifest({pushed}));
  RDMAD_ASSIGN_OR_RETURN(const Matching matching, MatchTensors(*manifest, wants));
  Got got = {.borrowed = matching.borrowed};
  for (const std::optional<uint32_t>& tensor : matching.tensors) {
    got.names.push_back(tensor ? manifest->tensors()[*tensor].spec->name : "-");
  }
  for (const absl::string_view name : matching.unread) got.unread.emplace_back(name);
  return got;
}

TEST(MatchTest, WrappersAreIgnoredOnEitherSideAtAnyDepth) {
  const NameVector spellings = {
      "a.0.w", "module.a.0.w", "module.module.a.0._orig_mod.w",
      "_fsdp_wrapped_module.a.0._fsdp_wrapped_module._checkpoint_wrapped_module.w"};
  for (const std::string& pushed : spellings) {
    for (const std::string& wanted : spellings) {
      EXPECT_EQ(Must(Get(Named({"b", pushed}), Named({wanted}))).names, NameVector{pushed});
    }
  }
  EXPECT_EQ(Must(Get(Named({"module.e"}, {{"module.h", "module.e"}}), Named({"h"}))).names,
            NameVector{"module.e"});
  for (const char* other : {"modules.a.0.w", "my_module.a.0.w", "a.0.w.module", "a.module_0.w"}) {
    EXPECT_TRUE(Fails(Get(Named({other}), Named({"a.0.w"})), Code::kNotFound)) << other;
  }
}

TEST(MatchTest, ASubmoduleCalledModuleIsNeverGuessedAt) {
  const NameVector real = {"w", "module.w"};
  EXPECT_EQ(Must(Get(Named(real), Named(real))).names, real);
  const Layout wrapped = Named({"module.w", "module.module.w"});
  EXPECT_TRUE(Fails(Get(wrapped, Lenient(Named(real))), Code::kInvalidArgument,
                    {"'module.w'", "'module.module.w'"}));
  EXPECT_TRUE(Fails(Get(Named(real), wrapped), Code::kInvalidArgument, {"'w'", "'module.w'"}));
  for (const char* only : {"w", "module.w", "_orig_mod.w"}) {
    EXPECT_TRUE(Fails(Get(Named({only}), Lenient(Named(real))), Code::kInvalidArgument,
                      {"'w'", "'module.w'", "could be either"}));
  }
  // Names of one tensor, on either side, leave nothing to guess.
  EXPECT_TRUE(Succeeds(Get(Named({"w"}), Named(real, {{"module.w", "w"}}))));
  EXPECT_TRUE(Succeeds(Get(Named({"w"}, {{"module.w", "w"}}), Named({"_orig_mod.w"}))));
}

TEST(MatchTest, ATiedNameBorrowsFromWhicheverTwinTheVersionHas) {
  const Layout tied = Named({"a", "b", "c"}, {{"b", "a"}, {"c", "a"}});
  for (const char* held : {"a", "b", "module.c"}) {
    for (const Layout& wants : {tied, Lenient(tied)}) {
      const Got got = Must(Get(Named({held}), wants));
      EXPECT_EQ(got.names, NameVector(3, held));
      EXPECT_EQ(got.borrowed.size(), 2);
    }
  }
  EXPECT_TRUE(Fails(Get(Named({"x"}), tied), Code::kNotFound, {"'a'"}));
  EXPECT_TRUE(Fails(Get(Named({"a"}), Named({"a", "b"})), Code::kNotFound, {"'b'"}));
  EXPECT_TRUE(
      Fails(Get(Named({"a"}), Named({"a", "b"}, {{"b", "b"}, {"a", "z"}})), Code::kNotFound));
}

TEST(MatchTest, ARankThatHoldsNoneOfATieNeedNotSeeIt) {
  Layout wants = Named({"embed", "head"});
  for (Layout::Shard& shard : wants.shards) shard.box = {{4}, {0}};
  EXPECT_EQ(Must(Get(Named({"embed"}), wants)).names, NameVector(2, "embed"));
  wants.shards.push_back({wants.shards[1].tensor, {{0}, {1}}});
  EXPECT_TRUE(Fails(Get(Named({"embed"}), wants), Code::kNotFound, {"'head'"}));
}

TEST(MatchTest, ATensorThatIsReadUnderAnyNameIsNotUnread) {
  const Layout pushed = Named({"a", "b", "module.c"}, {{"a2", "a"}, {"b2", "b"}});
  EXPECT_EQ(Must(Get(pushed, Named({"a2", "c"}))).unread, (NameVector{"b", "b2"}));
}

TEST(MatchTest, AWeightIsNotReadWithoutItsAdapters) {
  for (const auto& [weight, adapter] : std::vector<std::pair<std::string, std::string>>{
           {"weight", "lora_A"},
           {"q.weight", "q.lora_a.weight"},
           {"q.weight", "module.q._checkpoint_wrapped_module.lora_B.default.weight"},
           {"q.weight", "q.magnitude"},
           {"q.weight", "q.lora_magnitude_vector.default.weight"},
           {"q.weight", "q.ia3_l.default"},
           {"q.weight", "q.vera_lambda_b.default"},
           {"q.weight", "q.hada_w1_a.default"},
           {"q.weight", "q.adapter.linear_in.weight"},
           {"q.weight", "q_lora.down.weight"},
           {"embed.weight", "embed.lora_embedding_A.default"},
           {"fc1.weight0", "fc1.adapter.linear_out.weight"},
           {"attn.in_proj_weight", "attn.in_proj_weight_lora_A"},
           {"attn.linear.weight", "attn.lora_A"},
           {"experts.gate_proj", "experts.lora_gate_a"},
           {"q.base_layer.weight", "q.any_new_method.default"},
           {"e.base_layer.base_layer.w", "e.base_layer.lora_A.default.weight"},
           {"q.to_wrap.weight", "q.adapter.linear_in.weight"},
           {"head.original_module.weight", "head.modules_to_save.default.weight"},
           {"q.parametrizations.weight.original", "q.parametrizations.weight.0.A"}}) {
    const Layout pushed = Named({weight, adapter, "other.norm.weight"});
    EXPECT_TRUE(Fails(Get(pushed, Named({weight})), Code::kInvalidArgument,
                      {Quote(weight), Quote(adapter), "Merge"}))
        << adapter;
    EXPECT_EQ(Must(Get(pushed, Lenient(Named({weight})))).unread.front(), adapter);
    EXPECT_TRUE(Succeeds(Get(pushed, Named({weight, adapter}))));
    EXPECT_TRUE(Succeeds(Get(pushed, Named({"other.norm.weight"}))));
  }
  EXPECT_TRUE(Fails(Get(Named({"embed.weight", "head.lora_A"}),
                        Named({"embed.weight", "head.weight"}, {{"head.weight", "embed.weight"}})),
                    Code::kInvalidArgument, {"'head.lora_A'"}));
}

TEST(MatchTest, WhatOnlyLooksLikeAnAdapterMayBeLeftUnread) {
  for (const auto& [read, left] : std::vector<std::pair<std::string, std::string>>{
           {"attn.r_proj.weight", "attn.w_lora.lora.0.weight"},
           {"attn.q_proj.weight", "attn.linear_q_adapter_list.0.0.weight"},
           {"pos_embed", "adapter.proj.weight"},
           {"weight", "flora.weight"},
           {"layers.1.q.weight", "layers.10.q.lora_A.weight"},
           {"q.base_layer.weight", "q.base_layer.bias"},
           {"q.lora_A.weight", "q.base_layer.weight"}}) {
    EXPECT_TRUE(Succeeds(Get(Named({read, left}), Named({read})))) << left;
  }
}

TEST(MatchTest, ErrorsNameTheRemedy) {
  const auto typed = [](DType pushed, DType wanted) {
    return Get(WholeTensors({{"w", pushed, {4}}}), WholeTensors({{"w", wanted, {4}}}));
  };
  EXPECT_TRUE(Fails(typed(DType::kF32, DType::kBF16), Code::kInvalidArgument, {"dtype=\"bf16\""}));
  EXPECT_TRUE(
      Fails(typed(DType::kBF16, DType::kF8E4M3), Code::kInvalidArgument, {"name it in", "fp8="}));
  EXPECT_TRUE(
      Fails(typed(DType::kF8E4M3, DType::kBF16), Code::kInvalidArgument, {"leave it out", "fp8="}));

  const auto says = [](const std::string& pushed, const std::string& wanted, const char* phrase) {
    return Fails(Get(Named({pushed}), Named({wanted})), Code::kNotFound, {phrase});
  };
  EXPECT_TRUE(says("base_model.model.q.base_layer.weight", "q.weight", "merge_adapter()"));
  EXPECT_TRUE(says("q.weight", "base_model.model.q.base_layer.weight", "merge_and_unload()"));
  EXPECT_TRUE(says("q.lora_a.weight", "q.weight", "only LoRA adapters"));
  EXPECT_TRUE(says("q.weight", "q.lora_a.weight", "no LoRA adapters"));
  EXPECT_TRUE(says("q.parametrizations.weight.original", "q.weight", "Merge them"));
  EXPECT_TRUE(says("mlp.experts.0.up_proj.weight", "mlp.experts.gate_up_proj",
                   "Pull into the views that rdmad.split_experts"));
  EXPECT_TRUE(says("mlp.experts.gate_up_proj", "mlp.experts.0.up_proj.weight",
                   "Push the views that rdmad.split_experts"));
  EXPECT_TRUE(says("mlp.experts.0.w", "mlp.experts.1.w", "Did you mean"));
}

TEST(MatchTest, ScalesFollowTheirWeightThroughWrappersAndTies) {
  const auto weight = [](const char* name) { return TensorSpec{name, DType::kF8E4M3, {4, 4}}; };
  const auto scale = [](const char* name) { return TensorSpec{name, DType::kF32, {}}; };
  const Layout pushed = WholeTensors({weight("module.e"), scale("module.e_scale"), scale("n")});
  EXPECT_TRUE(Fails(Get(pushed, WholeTensors({weight("e"), scale("n")})), Code::kInvalidArgument,
                    {"add 'e_scale'"}));
  Layout tied = WholeTensors({weight("e"), scale("e_scale"), weight("h"), scale("h_scale")});
  tied.aliases = {{"h", "e"}};
  EXPECT_EQ(Must(Get(pushed, tied)).names,
            (NameVector{"module.e", "module.e_scale", "module.e", "module.e_scale"}));
  EXPECT_TRUE(Fails(Get(WholeTensors({weight("e"), scale("e_scale"), scale("h_scale")}), tied),
                    Code::kInvalidArgument, {"'h_scale' would get others"}));
}

TEST(MatchTest, BoxesOfScalesOfEveryKindMustCoverTheWeights) {
  const auto get = [](const Dims& shape, const Box& box, const Dims& scales_shape,
                      const std::vector<Box>& boxes) {
    const TensorSpec weight = {"w", DType::kF8E4M3, shape};
    const TensorSpec scales = {"w_scale", DType::kF32, scales_shape};
    Layout wants = {.shards = {{weight, box}}};
    for (const Box& part : boxes) wants.shards.push_back({scales, part});
    return Get(WholeTensors({weight, scales}), wants);
  };
  const auto lacks = [](const absl::StatusOr<Got>& got, const char* box) {
    return Fails(got, Code::kInvalidArgument, {"'w'", "'w_scale'", box});
  };
  const Box lower = {{256, 0}, {256, 256}};
  EXPECT_TRUE(Succeeds(get({512, 256}, lower, {512, 1}, {{{256, 0}, {256, 1}}})));
  EXPECT_TRUE(lacks(get({512, 256}, lower, {512, 1}, {{{0, 0}, {256, 1}}}), "[256:512, 0:1]"));
  EXPECT_TRUE(lacks(get({512, 256}, lower, {512, 8}, {{{256, 0}, {256, 4}}}), "[256:512, 4:8]"));
  EXPECT_TRUE(lacks(get({512, 256}, lower, {8, 4}, {{{0, 0}, {7, 4}}}), "[7:8, 0:4]"));
  EXPECT_TRUE(lacks(get({4, 8, 8}, {{2, 0, 0}, {2, 8, 8}}, {4}, {{{0}, {2}}}), "[2:4]"));
  // Two boxes that overlap are as large together as the one that is needed.
  EXPECT_TRUE(
      lacks(get({512, 128}, Box::Whole({512, 128}), {4, 1}, {{{0, 0}, {2, 1}}, {{1, 0}, {2, 1}}}),
            "[3:4, 0:1]"));

  std::vector<Box> rows;
  rows.reserve(1000);
  for (int64_t row = 0; row < 1000; ++row) rows.push_back({{row, 0}, {1, 1}});
  const Dims tall = {128'000, 128};
  EXPECT_TRUE(Succeeds(get(tall, Box::Whole(tall), {1000, 1}, rows)));
  rows[700] = rows[0];
  EXPECT_TRUE(lacks(get(tall, Box::Whole(tall), {1000, 1}, rows), "[700:701, 0:1]"));
}

}  // namespace
}  // namespace rdmad::test
