// The public C++ API, against a real daemon.

#include "rdmad/client.h"

#include <array>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/pull/destination.h"
#include "tests/support/matchers.h"
#include "tests/support/rank_weights.h"
#include "tests/support/test_daemon.h"

namespace rdmad::test {
namespace {

class ClientTest : public testing::Test {
 protected:
  ~ClientTest() override { client.Close(absl::ZeroDuration()).IgnoreError(); }

  Client Connect(const std::string& name_space = "test") { return daemon_.Connect(name_space); }

  absl::Status Commit(absl::Span<const Shard> shards, const PushOptions& options = {}) {
    const absl::StatusOr<PushHandle> push = client.Push("m", shards, options);
    return push.ok() ? push->WaitCommitted() : push.status();
  }

  template <size_t N>
  static Shard Of(const std::string& name, std::array<int32_t, N>& values,
                  const std::vector<int64_t>& shape = {N}) {
    return {.name = name, .dtype = DType::kI32, .data = values.data(), .shape = shape};
  }

 private:
  const TestDaemon daemon_;

 protected:
  Client client = Connect();
  std::array<int32_t, 6> six = {1, 2, 3, 4, 5, 6};
  std::array<int32_t, 6> out = {};
};

TEST_F(ClientTest, WeightsMayChangeAsSoonAsPushReturns) {  // FROZEN
  RankWeights weights(SmallModel(10'000));
  Must(client.Push("m", weights.Fill(1).shards(), {.version = 1}));
  weights.Fill(2);
  const PullReport report = Must(client.Pull("m", weights.shards(), {.version = 1}));
  EXPECT_TRUE(weights.Holds(1));
  EXPECT_EQ(report.bytes_by_transport,
            (std::map<std::string, uint64_t>{{"shm", weights.size_bytes()}}));
}

TEST_F(ClientTest, PreparedShardsServeEveryStepClientAndOption) {
  const PreparedShards source = Must(PreparedShards::Create({Of("w", six)}));
  const PreparedShards target = Must(PreparedShards::Create({Of("tied", out)}));
  for (const int step : {1, 2}) {
    six.fill(step);
    Must(client.Push("m", source, {.version = step, .aliases = {{"tied", "w"}}}));
    Must(Connect().Pull("m", target, {.version = step}));
    EXPECT_EQ(out, six);
  }
  Must(client.Push("m", source, {.version = 3}));
  EXPECT_TRUE(Fails(client.Pull("m", target, {.version = 3}), Code::kNotFound, {"'tied'"}));

  const PreparedShards both = Must(PreparedShards::Create({Of("w", six), Of("tied", out)}));
  EXPECT_EQ(Must(client.Pull("m", both, {.strict = false})).missing,
            std::vector<std::string>{"tied"});
  EXPECT_TRUE(Fails(client.Pull("m", both), Code::kNotFound, {"'tied'"}));
}

TEST_F(ClientTest, PreparedShardsKeepTheirCopiesWhereverAVersionLies) {
  const PreparedShards target = Must(PreparedShards::Create({Of("w", out)}));
  const pull::Destination& destination = *pull::Destination::Of(target);
  for (int step = 1; step <= 8; ++step) {
    six.fill(step);
    ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
    Must(client.Pull("m", target));
    EXPECT_EQ(out, six);
  }
  EXPECT_EQ(destination.installs_prepared(), 1);

  // The old segment goes, and another tensor moves this one within the new.
  ASSERT_TRUE(Succeeds(client.Remove("m")));
  std::array<int32_t, 5000> other = {};
  six.fill(9);
  ASSERT_TRUE(Succeeds(Commit({Of("a", other), Of("w", six)})));
  Must(client.Pull("m", target));
  EXPECT_EQ(out, six);
}

TEST_F(ClientTest, StagesThatOverlapShareNoCopies) {  // WHOLE
  const PreparedShards target = Must(PreparedShards::Create({Of("w", out)}));
  Subscription updates = Must(client.Subscribe("m", target));
  std::optional<Staged> earlier;
  for (int step = 1; step <= 6; ++step) {
    six.fill(step);
    ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
    Staged later = Must(updates.Wait());
    if (earlier) {
      Must(earlier->Install());
      EXPECT_EQ(out.back(), step - 1);
    }
    Must(later.Install());
    EXPECT_EQ(out, six);
    earlier = std::move(later);
  }
  EXPECT_EQ(pull::Destination::Of(target)->installs_prepared(), 2);
}

TEST_F(ClientTest, PreparedShardsAreCheckedWhenMadeAndAsDestinations) {
  EXPECT_TRUE(Fails(PreparedShards::Create({{"w", DType::kF32, nullptr, {6}}}),
                    Code::kInvalidArgument, {"'w'", "null"}));
  const PreparedShards cast = Must(PreparedShards::Create(
      {{.name = "w", .dtype = DType::kF32, .data = six.data(), .cast_to = DType::kBF16}}));
  Must(client.Push("m", cast));
  EXPECT_TRUE(Fails(client.Pull("m", cast), Code::kInvalidArgument, {"'w'", "only a push"}));
}

TEST_F(ClientTest, OnlyAPushQuantisesAndOnlyAMatrixOfFloats) {
  std::array<float, 4> values = {896, -2, 0, 3};
  Shard weight = {.name = "w",
                  .dtype = DType::kF32,
                  .data = values.data(),
                  .shape = {2, 2},
                  .fp8 = Fp8Scale::kPerTensor};
  ASSERT_TRUE(Succeeds(Commit({weight})));
  std::array<uint8_t, 4> stored = {};
  float scale = 0;
  Must(client.Pull(
      "m", {{"w", DType::kF8E4M3, stored.data(), {2, 2}}, {"w_scale", DType::kF32, &scale}}));
  EXPECT_EQ(stored, (std::array<uint8_t, 4>{0x7e, 0xb8, 0x00, 0x3c}));
  EXPECT_EQ(scale, 2);

  EXPECT_TRUE(Fails(client.Pull("m", {weight}), Code::kInvalidArgument, {"'w'", "only a push"}));
  EXPECT_TRUE(Fails(client.Verify("m", {weight}), Code::kInvalidArgument, {"'w'", "only a push"}));
  weight.shape = {4};
  EXPECT_TRUE(Fails(Commit({weight}), Code::kInvalidArgument, {"'w'", "two dimensions"}));
  weight.cast_to = DType::kBF16;
  EXPECT_TRUE(Fails(Commit({weight}), Code::kInvalidArgument, {"'w'", "both cast_to and fp8"}));
}

TEST_F(ClientTest, StagingWritesNothingUntilInstall) {  // WHOLE
  Staged staged = Must(client.Stage("m", {Of("w", out)}, {.version = 3}));
  EXPECT_FALSE(Must(staged.Ready()));
  ASSERT_TRUE(Succeeds(Commit({Of("w", six)}, {.version = 3, .run = "r"})));
  ASSERT_TRUE(Succeeds(staged.Wait()));
  EXPECT_EQ(out, decltype(out){});
  EXPECT_EQ(Must(staged.Install()).run, "r");
  EXPECT_EQ(out, six);
}

TEST_F(ClientTest, ViewsMayBeStridedOnBothSides) {
  Shard transposed = Of("w", six, {3, 2});
  transposed.strides = {1, 3};
  ASSERT_TRUE(Succeeds(Commit({transposed})));  // [[1, 4], [2, 5], [3, 6]]
  Shard column = Of("w", out, {3, 1});
  column.global_shape = {3, 2};
  column.offset = {0, 1};
  column.strides = {2, 99};
  Must(client.Pull("m", {column}));
  EXPECT_EQ(out, (std::array{4, 0, 5, 0, 6, 0}));
}

TEST_F(ClientTest, AMismatchIsAnErrorBeforeAnythingIsWritten) {  // WHOLE
  ASSERT_TRUE(Succeeds(Commit({Of("a", six), Of("model.b", six)})));
  std::array<int32_t, 6> other = {};
  Shard wrong_dtype = Of("model.b", other);
  wrong_dtype.dtype = DType::kF32;
  EXPECT_TRUE(Fails(client.Pull("m", {Of("a", out), wrong_dtype}), Code::kInvalidArgument,
                    {"I32 [6]", "F32 [6]"}));
  EXPECT_TRUE(Fails(client.Pull("m", {Of("a", out), Of("model.b", other, {2, 3})}),
                    Code::kInvalidArgument, {"[2, 3]"}));
  EXPECT_TRUE(Fails(client.Pull("m", {Of("a", out), Of("b", other)}), Code::kNotFound,
                    {"Did you mean 'model.b'"}));
  Shard broadcast = Of("model.b", other);
  broadcast.strides = {0};
  EXPECT_TRUE(
      Fails(client.Pull("m", {Of("a", out), broadcast}), Code::kInvalidArgument, {"broadcast"}));
  EXPECT_EQ(out, decltype(out){});
}

TEST_F(ClientTest, TiedDestinationsNeedTiedSources) {
  std::array<int32_t, 6> other = {1, 2, 3, 4, 5, 7};
  ASSERT_TRUE(Succeeds(Commit({Of("embed", six), Of("other", other)},
                              {.aliases = {{"head", "embed"}}, .metadata = {{"k", "v"}}})));
  EXPECT_TRUE(Fails(client.Pull("m", {Of("embed", out), Of("other", out)}), Code::kInvalidArgument,
                    {"same memory"}));
  Must(client.Pull("m", {Of("embed", out), Of("head", out)}));
  EXPECT_EQ(out, six);
  const VersionContents contents = Must(client.Describe("m"));
  EXPECT_EQ(contents.tensors.size(), 2);
  EXPECT_EQ(contents.aliases.at("head"), "embed");
  EXPECT_EQ(contents.metadata.at("k"), "v");
}

TEST_F(ClientTest, BadShardsAndOptionsAreNamedAndLoseNothing) {
  ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
  const auto refused = [&](const Shard& shard, const std::string& phrase,
                           const PushOptions& options = {}) {
    return Fails(Commit({shard}, options), Code::kInvalidArgument, {phrase});
  };
  void* data = six.data();
  EXPECT_TRUE(refused({"w", DType::kI32, data, {6}, {8}, {3}}, "out of range"));
  EXPECT_TRUE(refused({"w", DType::kI32, data, {6}, {8}, {0}}, "gap at [6:8]"));
  EXPECT_TRUE(refused({"w", DType::kI32, data, {INT64_MAX, 4}}, "overflows"));
  EXPECT_TRUE(refused({"w", DType::kI32, data, {6}, {}, {}, {INT64_MAX}}, "strides"));
  EXPECT_TRUE(refused({"w", DType::kI32, nullptr, {6}}, "null"));
  EXPECT_TRUE(refused({"w", DType::kF4, data, {2, 2}, {}, {}, {1, 2}}, "through a byte"));
  EXPECT_TRUE(refused(Of("\xff", six), "UTF-8"));
  EXPECT_TRUE(refused(Of(std::string(5000, 'n'), six), "at most 4096"));
  EXPECT_TRUE(refused(Of("w", six), "from 0 to 1", {.rank = 2, .world_size = 2}));
  EXPECT_TRUE(refused(Of("w", six), "world size", {.world_size = 0}));
  EXPECT_TRUE(refused(Of("w", six), "timeout", {.timeout = absl::ZeroDuration()}));
  EXPECT_EQ(Must(client.Pull("m", {Of("w", out)})).version, 1);
  EXPECT_EQ(out, six);
}

TEST_F(ClientTest, AFailureThatNobodyWaitedForIsRaisedOnce) {
  const PushOptions alone = {.world_size = 2, .timeout = absl::Milliseconds(200)};
  Must(client.Push("m", {Of("w", six)}, alone));
  absl::Status raised;
  for (int i = 0; i < 600 && raised.ok(); ++i, absl::SleepFor(absl::Milliseconds(50))) {
    raised = client.Push("another", {Of("w", six)}).status();
  }
  EXPECT_TRUE(Fails(raised, Code::kDeadlineExceeded, {"an earlier push", "rank 1"}));
  Must(client.Push("m", {Of("w", six)}, alone));
  EXPECT_TRUE(Fails(client.Close(), Code::kDeadlineExceeded, {"rank 1"}));
  EXPECT_TRUE(Fails(client.Push("m", {}), Code::kFailedPrecondition, {"closed"}));
}

TEST_F(ClientTest, AWaitThatTimesOutLeavesThePushPending) {
  const PushHandle first = Must(client.Push("m", {Of("w", six)}, {.world_size = 2}));
  EXPECT_TRUE(Fails(first.WaitCommitted(absl::Milliseconds(10)), Code::kDeadlineExceeded,
                    {"not committed yet"}));
  ASSERT_TRUE(Succeeds(Commit({}, {.rank = 1, .world_size = 2})));  // A rank may hold nothing.
  EXPECT_TRUE(Succeeds(first.WaitCommitted()));
}

TEST_F(ClientTest, OnlyAPushCastsAndOnlyAmongThreeTypes) {
  Shard shard = Of("w", six);
  shard.cast_to = DType::kBF16;
  EXPECT_TRUE(Fails(Commit({shard}), Code::kInvalidArgument, {"'w'", "F32, BF16 and F16"}));
  shard.dtype = DType::kF32;
  ASSERT_TRUE(Succeeds(Commit({shard})));
  EXPECT_EQ(Must(client.Describe("m")).tensors.at(0).dtype, DType::kBF16);
  EXPECT_TRUE(Fails(client.Pull("m", {shard}), Code::kInvalidArgument, {"only a push"}));
}

TEST_F(ClientTest, AStreamThatIsDroppedAbortsItsVersion) {
  const PushHandle other = Must(client.Push("m", {}, {.version = 1, .rank = 1, .world_size = 2}));
  ASSERT_TRUE(
      Succeeds(Must(client.BeginPush("m", {.version = 1, .world_size = 2})).Add({Of("w", six)})));
  EXPECT_TRUE(Fails(other.WaitCommitted(), Code::kAborted, {"rank 0", "not finished"}));
}

TEST_F(ClientTest, AnUpdateInstallsWhereItWasToldOrWhereItIsToldNow) {
  Subscription updates = Must(client.Subscribe("m", {Of("w", out)}));
  EXPECT_FALSE(Must(updates.Poll()).has_value());
  ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
  Staged staged = Must(updates.Wait());
  std::array<int32_t, 6> moved = {};
  EXPECT_TRUE(Fails(staged.Install({Of("w", moved, {2, 3})}), Code::kInvalidArgument, {"differs"}));
  Must(staged.Install({Of("w", moved)}));
  EXPECT_EQ(moved, six);
  EXPECT_EQ(out, decltype(out){});
  Must(staged.Install());
  EXPECT_EQ(out, six);
}

TEST_F(ClientTest, EachWayToInstallCountsAndStagingDoesNot) {  // CURRENT
  const auto is_served = [&](uint64_t version, absl::Duration timeout = absl::Seconds(30)) {
    return client.WaitInstalled("m", version, {.timeout = timeout}).ok();
  };
  Client reader = Connect();
  ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
  Must(reader.Pull("m", {Of("w", out)}));
  EXPECT_TRUE(is_served(1));

  ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
  Staged staged = Must(reader.Stage("m", {Of("w", out)}));
  ASSERT_TRUE(Succeeds(staged.Wait()));
  EXPECT_FALSE(is_served(2, absl::Milliseconds(100)));
  Must(staged.Install());
  EXPECT_TRUE(is_served(2));

  ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
  Must(Must(reader.StageAll("m")).Map());
  EXPECT_TRUE(is_served(3));
}

TEST_F(ClientTest, NamespacesKeepJobsApart) {
  ASSERT_TRUE(Succeeds(Commit({Of("w", six)})));
  EXPECT_TRUE(
      Fails(Connect("another").Pull("m", {Of("w", out)}, {.timeout = absl::Milliseconds(200)}),
            Code::kDeadlineExceeded, {"namespace"}));
}

TEST_F(ClientTest, ThreadsMayShareAClient) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([this, t] {
      RankWeights pushed(SmallModel(100 + t));
      const RankWeights pulled(SmallModel(100 + t, 1), 1, 2);
      for (uint64_t step = 1; step <= 50; ++step) {
        ASSERT_TRUE(
            Succeeds(client.Push(absl::StrCat(t), pushed.Fill(step).shards(), {.version = step})));
        ASSERT_TRUE(Succeeds(client.Pull(absl::StrCat(t), pulled.shards(), {.version = step})));
        ASSERT_TRUE(pulled.Holds(step));
      }
    });
  }
}

}  // namespace
}  // namespace rdmad::test
