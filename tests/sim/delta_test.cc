// Sending only what has changed.
#include <array>

#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

class DeltaSimTest : public SimTest {
 protected:
  static constexpr int64_t kTall =
      12'000;  // 12 MB: pieces that are read in place, and packed ones.

  DeltaSimTest() { StartNodes(DeltaMode::kAlways); }

  void StartNodes(DeltaMode mode) {
    cluster.defaults.delta = mode;
    for (const char* node : {"a", "b"}) cluster.Start(node);
  }

  std::vector<TensorPlan> Model(int matrix_cut) const {
    std::vector<TensorPlan> model = SmallModel(rows, matrix_cut);
    for (TensorPlan& tensor : model) tensor.change_one_in = change_one_in;
    return model;
  }

  // From two ranks.
  void Push(uint64_t version) {
    std::array<SimClient, 2> ranks = {SimClient(cluster, "a"), SimClient(cluster, "a")};
    std::array<uint64_t, 2> pushes = {};
    for (int rank = 0; rank < 2; ++rank) {
      pushes.at(rank) =
          Must(ranks.at(rank).Push(RankWeights(Model(0), rank, 2).Fill(version),
                                   {.version = version, .rank = rank, .world_size = 2}));
    }
    for (int rank = 0; rank < 2; ++rank)
      ASSERT_TRUE(Succeeds(ranks.at(rank).WaitCommitted(pushes.at(rank))));
  }

  // Reshards it, and returns how much of that crossed the wire.
  double Pull(uint64_t version, const std::string& node = "b") {
    const RankWeights into(Model(1), 1, 2);
    const uint64_t before = cluster.Status(node).bytes_received();
    staged = Must(SimClient(cluster, node).Pull(into, {.version = version}));
    EXPECT_TRUE(into.Holds(version));
    EXPECT_EQ(staged.wire_bytes(), cluster.Status(node).bytes_received() - before);
    EXPECT_EQ(staged.bytes_by_transport().at("fast"), into.size_bytes());
    return static_cast<double>(staged.wire_bytes()) / static_cast<double>(into.size_bytes());
  }

  double Sync(uint64_t version) {
    Push(version);
    return Pull(version);
  }

  // Flips a bit in the middle of the last piece of the last pull, on that node.
  void DamageCopy(const std::string& node) {
    SimClient reader(cluster, node);
    const v1::Staged copy =
        Must(reader.WaitStaged(Must(reader.Stage(RankWeights(Model(1), 1, 2)))));
    const v1::Staged::Source& source = *copy.sources().rbegin();
    Must(reader.MapToDamage(source.segment())).data()[source.offset() + 100] ^= std::byte{1};
  }

  int64_t rows = kTall;
  uint32_t change_one_in = 50;
  v1::Staged staged;
};
INSTANTIATE_TEST_SUITE_P(Seeds, DeltaSimTest, testing::Range(0, 2));

TEST_P(DeltaSimTest, TwoPerCentOfChangeMovesAFifteenthOrLessThroughResharding) {
  EXPECT_GE(Sync(1), 1);
  const uint64_t sent = cluster.BytesSent("a");
  const uint64_t read = cluster.fast.bytes_read;
  EXPECT_LT(Sync(2), 1.0 / 15);
  EXPECT_GT(staged.wire_bytes(), 0);
  EXPECT_EQ(cluster.BytesSent("a") - sent, staged.wire_bytes());
  EXPECT_EQ(cluster.fast.bytes_read - read, staged.wire_bytes());
  EXPECT_LT(Sync(3), 1.0 / 15);
}

TEST_P(DeltaSimTest, FrozenPiecesDoNotMoveEvenWithDeltasOff) {
  StartNodes(DeltaMode::kNever);
  change_one_in = 0;
  Sync(1);
  const uint64_t read = cluster.fast.bytes_read;
  EXPECT_EQ(Sync(2), 0);
  EXPECT_EQ(cluster.fast.bytes_read, read);
  change_one_in = 50;
  EXPECT_GE(Sync(3), 1);
}

TEST_P(DeltaSimTest, DenseChangeComesWhole) {
  change_one_in = 1;
  const double whole = Sync(1);
  EXPECT_EQ(Sync(2), whole);
}

TEST_P(DeltaSimTest, WithoutItsBaseAReaderGetsWholePieces) {
  Sync(1);
  for (const uint64_t version : {2, 3}) Push(version);  // The first has now retired.
  EXPECT_GE(Pull(3), 1);
  rows = kTall / 2;  // Some pieces keep their IDs.
  Sync(4);
  EXPECT_LT(Sync(5), 1.0 / 15);
}

TEST_P(DeltaSimTest, ABaseGivesWayWhenItsMemoryIsNeeded) {  // BOUNDED
  cluster.Start("b", RankWeights(Model(1), 1, 2).size_bytes() * 3 / 2);
  for (const uint64_t version : {1, 2, 3}) EXPECT_GE(Sync(version), 1);
}

TEST_P(DeltaSimTest, ABaseGivesWayInTheMiddleOfAFetch) {  // BOUNDED
  rows = 24'000;
  const RankWeights into(Model(1), 1, 2);
  cluster.defaults.rate_limit = 1e6;  // The deltas then come one by one.
  cluster.Start("a");
  cluster.Start("b", into.size_bytes() * 5 / 2);
  Sync(1);
  Push(2);
  SimClient reader(cluster, "b");
  const uint64_t read = cluster.fast.bytes_read;
  const uint64_t stage = Must(reader.Stage(into, {.version = 2}));
  while (cluster.fast.bytes_read == read) cluster.runtime.RunFor(absl::Milliseconds(1));
  Must(SimClient(cluster, "b", {"", "other"}).BeginPush(into, {}));
  EXPECT_GT(Must(reader.Finish(stage, into)).wire_bytes(), into.size_bytes() / 10);
  EXPECT_TRUE(into.Holds(2));
}

TEST_P(DeltaSimTest, ARelaySendsDeltasFromItsOwnCopies) {
  cluster.Start("c");
  Sync(1);
  Pull(1, "c");
  Sync(2);
  const uint64_t sent = cluster.BytesSent("a");
  EXPECT_LT(Pull(2, "c"), 1.0 / 15);
  EXPECT_EQ(staged.routes(0).node(), "b");
  EXPECT_EQ(cluster.BytesSent("a"), sent);
}

TEST_P(DeltaSimTest, ADamagedBaseCostsOneWholePieceAndNoRail) {  // CHECKED
  for (const uint32_t one_in : {50, 0}) {
    change_one_in = one_in;
    const uint64_t version = one_in == 0 ? 3 : 1;
    const uint64_t failures = cluster.Status("b").checksum_failures();
    Sync(version);
    DamageCopy("b");
    EXPECT_LT(Sync(version + 1), 0.5);
    EXPECT_EQ(cluster.Status("b").checksum_failures(), failures + 1);
  }
}

TEST_P(DeltaSimTest, ADeltaThatIsDamagedOnTheWireIsNeverInstalled) {  // CHECKED
  change_one_in = 10;
  Sync(1);
  cluster.fast.reads_to_flip = 1;
  Sync(2);
  EXPECT_EQ(cluster.fast.flipped, 1);
  EXPECT_EQ(cluster.Status("b").checksum_failures(), 1);
}

// The reader is not told of the sender's limit, and so has to measure it.
TEST_P(DeltaSimTest, AutoTakesDeltasOnceItHasMeasuredASlowLink) {
  StartNodes(DeltaMode::kAuto);
  cluster.defaults.rate_limit = 1e7;
  cluster.Start("a");
  const absl::Duration whole = Time([&] { Sync(1); });
  Push(2);
  cluster.runtime.RunFor(absl::Seconds(1));  // The limit is still paying for the last batch.
  EXPECT_LT(Time([&] { EXPECT_LT(Pull(2), 1.0 / 15); }), whole / 8);
}

}  // namespace
}  // namespace rdmad::test
