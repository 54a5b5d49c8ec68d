// Where weights lie on nodes with GPUs, and how they make way.

#include "kernels/gpu/gpu.h"

#include <array>
#include <future>
#include <thread>

#include "common/status.h"
#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

// A GPU's default budget is then 8 MiB.
constexpr uint64_t kGpuBytes = 80 * kMiB;

class GpuMemoryTest : public testing::TestWithParam<int> {
 protected:
  GpuMemoryTest() {
    cluster.fast.reaches_gpus = true;
    for (const char* node : {"a", "b"}) {
      cluster.AddGpus(node, 2, kGpuBytes);
      cluster.Start(node);
    }
  }

  // Of that many MiB, in tensors of 1 MiB. With two ranks, the odd ones are cut by column.
  static RankWeights Model(int size_mib, int rank = 0, int ranks = 1, uint32_t change_one_in = 1) {
    std::vector<TensorPlan> model;
    model.reserve(size_mib);
    for (int i = 0; i < size_mib; ++i) {
      model.push_back({absl::StrCat("w", i), {512, 1024}, i % 2, change_one_in});
    }
    return RankWeights(model, rank, ranks);
  }

  std::unique_ptr<SimClient> OnGpu(const std::string& node, int gpu = 0) {
    auto client = std::make_unique<SimClient>(cluster, node);
    client->UseGpu(gpu);
    return client;
  }

  // Returns the pull's answer, once every byte has been compared.
  v1::Staged Pull(SimClient& server, RankWeights into, uint64_t step) {
    v1::Staged staged = Must(server.Pull(into.Fill(0), {.version = step}));
    EXPECT_TRUE(into.Holds(step));
    return staged;
  }

  static void Push(SimClient& trainer, RankWeights weights, uint64_t step) {
    ASSERT_TRUE(Succeeds(trainer.PushAndCommit(weights.Fill(step), {.version = step})));
  }

  SimGpu& GpuOf(const std::string& node, int gpu = 0) { return *cluster.gpus.at(node).at(gpu); }

  SimCluster cluster{static_cast<uint64_t>(GetParam())};
};

TEST_P(GpuMemoryTest, OneShareOfRoomServesEveryStepAndLosesNoVersion) {
  const auto trainer = OnGpu("a");
  const auto server = OnGpu("b");
  for (uint64_t step = 1; step <= 5; ++step) {
    Push(*trainer, Model(8), step);
    EXPECT_EQ(trainer->gpu_bytes(), 8 * kMiB);
    EXPECT_EQ(Pull(*server, Model(8), step).host_staging(), "");
    EXPECT_EQ(server->gpu_bytes(), 8 * kMiB);
    EXPECT_EQ(cluster.fast.bytes_from_gpus, step * 8 * kMiB);
    EXPECT_EQ(cluster.fast.bytes_to_gpus, step * 8 * kMiB);
  }
  EXPECT_EQ(GpuOf("a").allocated_bytes, 8 * kMiB);
  for (const char* node : {"a", "b", "catalog"}) {
    SimClient latecomer(cluster, node);
    Pull(latecomer, Model(8), 4);
  }
}

TEST_P(GpuMemoryTest, WhatDoesNotFitSpillsAndTheRestStays) {
  const auto trainer = OnGpu("a");
  const std::array servers = {OnGpu("b"), OnGpu("a"), OnGpu("a", 1)};
  for (uint64_t step = 1; step <= 4; ++step) {
    Push(*trainer, Model(24), step);
    EXPECT_GE(trainer->gpu_bytes(), 6 * kMiB);
    for (const auto& server : servers) {
      const v1::Staged staged = Pull(*server, Model(24, 1, 2), step);
      EXPECT_EQ(staged.host_staging_is_planned(), !staged.host_staging().empty());
      EXPECT_GE(server->gpu_bytes(), 3 * kMiB);
      EXPECT_LE(server->gpu_bytes(), 8 * kMiB);
    }
  }
}

TEST_P(GpuMemoryTest, AHeldExtentIsNotTaken) {  // PINNED
  const auto trainer = OnGpu("a");
  const auto server = OnGpu("a");
  Push(*trainer, Model(8), 1);
  const RankWeights into = Model(8);
  const uint64_t stage = Must(server->Stage(into, {.version = 1}));
  const v1::Staged staged = Must(server->WaitStaged(stage));
  Push(*trainer, Model(8), 2);
  EXPECT_EQ(trainer->gpu_bytes(), 0);
  ASSERT_TRUE(Succeeds(server->Install(staged, into)));
  EXPECT_TRUE(into.Holds(1));
  server->Release(stage);
  Push(*trainer, Model(8), 3);
  EXPECT_EQ(trainer->gpu_bytes(), 8 * kMiB);
}

TEST_P(GpuMemoryTest, ItTakesOnlyWhatIsFreeAndGivesItBack) {
  const auto trainer = OnGpu("a");
  GpuOf("a").taken_bytes = kGpuBytes - (7 * kMiB);  // And 2.5 MiB are left free.
  Push(*trainer, Model(8), 1);
  EXPECT_THAT(trainer->gpu_bytes(), testing::AnyOf(2 * kMiB, 4 * kMiB));

  GpuOf("a").taken_bytes = kGpuBytes - GpuOf("a").allocated_bytes;
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_EQ(GpuOf("a").allocated_bytes, 0);
  EXPECT_EQ(GpuOf("a").daemon_contexts, 0);
  SimClient server(cluster, "b");
  Pull(server, Model(8), 1);

  GpuOf("a").taken_bytes = 0;
  Push(*trainer, Model(8), 2);
  EXPECT_EQ(trainer->gpu_bytes(), 8 * kMiB);
}

TEST_P(GpuMemoryTest, TheNextJobFindsTheGpuEmpty) {
  auto trainer = OnGpu("a");
  auto server = OnGpu("b");
  Push(*trainer, Model(6), 1);
  Pull(*server, Model(6, 0, 2), 1);
  cluster.runtime.RunFor(absl::Seconds(5));
  EXPECT_GE(GpuOf("a").allocated_bytes, 6 * kMiB);
  trainer->Leave();
  trainer.reset();
  server.reset();
  cluster.runtime.RunFor(absl::Seconds(1));
  for (const char* node : {"a", "b"}) {
    EXPECT_EQ(GpuOf(node).allocated_bytes, 0);
    EXPECT_EQ(GpuOf(node).daemon_contexts, 0);
    SimClient reader(cluster, node);
    Pull(reader, Model(6, 0, 2), 1);
  }
}

TEST_P(GpuMemoryTest, AVersionThatWasWrittenBackOutlastsItsGpu) {
  auto trainer = OnGpu("a");
  Push(*trainer, Model(6), 1);
  cluster.runtime.RunFor(absl::Seconds(1));
  GpuOf("a").failed = true;
  trainer->Leave();
  trainer.reset();
  cluster.runtime.RunFor(absl::Seconds(1));
  SimClient server(cluster, "b");
  Pull(server, Model(6, 0, 2), 1);
}

TEST_P(GpuMemoryTest, AFailedGpuIsLeftThoughItsClientsStay) {
  const auto trainer = OnGpu("a");
  for (uint64_t step = 1; step <= 4; ++step) Push(*trainer, Model(2), step);
  cluster.runtime.RunFor(absl::Seconds(1));
  GpuOf("a").failed = true;
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_EQ(GpuOf("a").allocated_bytes, 0);
  EXPECT_EQ(GpuOf("a").daemon_contexts, 0);
}

TEST_P(GpuMemoryTest, ACopyThatIsLostWithItsGpuIsFetchedAgain) {  // ALONE
  const auto trainer = OnGpu("a");
  const auto first = OnGpu("b");
  Push(*trainer, Model(6), 1);
  Pull(*first, Model(6), 1);
  GpuOf("b").failed = true;
  SimClient on_host(cluster, "b");
  Pull(GetParam() % 2 == 0 ? on_host : *OnGpu("b", 1), Model(6), 1);
  EXPECT_EQ(cluster.Status("b").bytes_received(), 12 * kMiB);
}

TEST_P(GpuMemoryTest, WhatIsDamagedBetweenTwoGpusIsNotInstalled) {  // CHECKED
  const auto trainer = OnGpu("a");
  const std::array servers = {OnGpu("b", 0), OnGpu("b", 1)};
  Push(*trainer, Model(6), 1);
  Pull(*servers[0], Model(6), 1);
  GpuOf("b", 1).damages_copies = true;
  EXPECT_THAT(Pull(*servers[1], Model(6), 1).host_staging(), testing::HasSubstr("was damaged"));
}

// One of them has no room on its GPU, and they want some of the same pieces.
TEST_P(GpuMemoryTest, ReadersOnOneNodeFetchNothingTwice) {
  GpuOf("b", GetParam() % 2).taken_bytes = kGpuBytes;
  const std::array servers = {OnGpu("b", 0), OnGpu("b", 1)};
  const std::vector<TensorPlan> model = {{"whole", {2048, 1024}, std::nullopt},
                                         {"cut", {2048, 1024}}};
  const std::array into = {RankWeights(model, 0, 2), RankWeights(model, 1, 2)};
  std::vector<uint64_t> stages;
  for (const int i : {0, 1}) stages.push_back(Must(servers[i]->Stage(into[i], {.version = 1})));
  const auto trainer = OnGpu("a");
  Push(*trainer, RankWeights(model), 1);
  for (const int i : {0, 1}) {
    ASSERT_TRUE(Succeeds(servers[i]->Finish(stages[i], into[i])));
    EXPECT_TRUE(into[i].Holds(1));
    EXPECT_EQ(servers[i]->gpu_bytes(), i == GetParam() % 2 ? 0 : 6 * kMiB);
  }
  EXPECT_EQ(cluster.Status("b").bytes_received(), 8 * kMiB);
}

// At both ends, the base has had to leave the GPU.
TEST_P(GpuMemoryTest, DeltasNeedNoRoomForTheirBase) {
  cluster.defaults.delta = DeltaMode::kAlways;
  cluster.Start("b");
  const auto trainer = OnGpu("a");
  const auto server = OnGpu("b");
  for (uint64_t step = 1; step <= 4; ++step) {
    Push(*trainer, Model(8, 0, 1, 50), step);
    const v1::Staged staged = Pull(*server, Model(8, 0, 1, 50), step);
    EXPECT_LE(staged.wire_bytes(), step == 1 ? 8 * kMiB : kMiB / 2);
    EXPECT_EQ(server->gpu_bytes(), 8 * kMiB);
  }
}

// The spare reaches into a chunk of pinned memory that the home does not have.
// It would have nowhere to land, since only a reader that asks for deltas registers its home.
TEST_P(GpuMemoryTest, ADeltaThatWasNotAskedForHoldsUpNoPull) {  // ALONE
  cluster.defaults.delta = DeltaMode::kNever;
  cluster.Start("b");
  const auto trainer = OnGpu("a");
  const auto server = OnGpu("b");
  Push(*trainer, Model(4), 1);
  Pull(*server, Model(4), 1);
  Push(*trainer, Model(4), 2);
  int lies_told = 0;
  cluster.network.tamper = [&](const wire::Request& request, wire::Response& response) {
    if (response.offers().batches().empty() || lies_told++ > 0) return;
    ASSERT_FALSE(request.read().open().base_checksums().empty());
    ASSERT_EQ(request.read().open().most_delta_percent(), 0);
    response.mutable_offers()->mutable_batches(0)->set_delta_bytes(0, 64);
  };
  Pull(*server, Model(4), 2);
  EXPECT_GT(lies_told, 0);
}

TEST(GpuSpareTest, AnExtentMayBeLargerThanItsHome) {
  SimCluster cluster(1);
  cluster.defaults.delta = DeltaMode::kAlways;
  cluster.AddGpus("b", 1, 800 * kMiB);
  for (const char* node : {"a", "b"}) cluster.Start(node);
  SimClient trainer(cluster, "a");
  SimClient server(cluster, "b");
  server.UseGpu(0);
  const TensorPlan base = {"w", {30 * 1024, 1024}, 0, 50};
  const TensorPlan more = {"x", {3 * 1024, 1024}, 0, 50};
  for (uint64_t step = 1; step <= 2; ++step) {
    RankWeights pushed({base, more});
    ASSERT_TRUE(Succeeds(trainer.PushAndCommit(pushed.Fill(step), {.version = step})));
    RankWeights into(step == 1 ? std::vector{base, more} : std::vector{base});
    const v1::Staged staged = Must(server.Pull(into, {.version = step}));
    EXPECT_TRUE(into.Holds(step));
    EXPECT_EQ(staged.wire_bytes() < 8 * kMiB, step == 2);
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, GpuMemoryTest, Seeds());

TEST(GpuWorkspaceTest, CallsRunSideBySideAgainOnceThereIsMemory) {  // ALONE
  const std::shared_ptr<SimGpu> device = NewSimGpus("a", 1, kGpuBytes).front();
  const auto driver = NewSimDriver({device});
  const auto gpu = Must(Gpu::Open(*driver, device->info, GpuDriver::Use::kAsOwner));
  std::array<std::byte, 2> bytes{};
  const auto copy = [&] { EXPECT_TRUE(Succeeds(gpu->CopyBytes(&bytes[0], {&bytes[1], 1}))); };

  // A second call finds the only workspace in use, cannot make another, and waits its turn.
  for (int round = 0; round < 8; ++round) {
    std::promise<void> refused;
    device->before_new_stream = [&] {
      refused.set_value();
      return ResourceExhausted("the simulated GPU is full");
    };
    std::jthread second;
    device->during_next_wait = [&] {
      second = std::jthread(copy);
      EXPECT_EQ(refused.get_future().wait_for(std::chrono::seconds(20)), std::future_status::ready);
    };
    copy();
  }
  device->before_new_stream = absl::OkStatus;
  device->during_next_wait = copy;
  copy();
}

}  // namespace
}  // namespace rdmad::test
