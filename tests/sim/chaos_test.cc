// A training loop under random faults. RDMAD_TEST_SEEDS sets how many seeds run, and
// RDMAD_TEST_FIRST_SEED where they start. RDMAD_LOG_LEVEL=info shows the nodes' logs.

#include <array>
#include <list>

#include "absl/strings/numbers.h"
#include "common/environment.h"
#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

constexpr int64_t kRows = 200;
constexpr uint64_t kStormSteps = 12;
constexpr absl::Duration kTimeout = absl::Seconds(20);
constexpr std::array kNodes = {"catalog", "a", "b", "c"};

uint64_t Setting(const char* name, uint64_t otherwise) {
  uint64_t value = 0;
  return absl::SimpleAtoi(GetVariable(name), &value) ? value : otherwise;
}

class Storm {
 public:
  explicit Storm(uint64_t seed) : cluster_(seed) {
    for (const char* node : {"a", "b", "c"}) cluster_.Start(node);
  }

  void Run() {
    uint64_t version = 1;
    for (; version <= kStormSteps; ++version) {
      for (int i = 0; i < 2; ++i) {
        // Most land within the step, which takes some tens of milliseconds.
        cluster_.runtime.Later(absl::Milliseconds(60), [this] { InjectFault(); });
      }
      Step(version);
      if (Roll(2) == 0) Heal();
    }
    cluster_.runtime.RunFor(absl::Seconds(1));
    Heal();
    EXPECT_EQ(Step(version), 2) << "no progress after the faults stopped";  // BOUNDED

    EXPECT_TRUE(Succeeds(cluster_.Remove("a")));
    cluster_.runtime.RunFor(absl::Seconds(30));
    for (const char* node : kNodes) {
      const StatusReport status = cluster_.Status(node);
      EXPECT_EQ(status.memory().used_bytes(), 0) << node;  // BOUNDED
      EXPECT_EQ(status.leases_size(), 0) << node;
      for (const StatusReport::Actor& actor : status.actors())
        EXPECT_EQ(actor.last_failure(), "") << actor.name();
    }
  }

  uint64_t trace() const { return cluster_.runtime.trace(); }
  int failed_pulls() const { return failed_pulls_; }
  int installs() const { return installs_; }

 private:
  struct Reader {
    std::string node;
    RankWeights weights;
    uint64_t step = 0;
  };

  uint64_t Roll(uint64_t sides) { return cluster_.runtime.Random() % sides; }

  void InjectFault() {
    const char* node = kNodes[Roll(kNodes.size())];
    switch (Roll(12)) {
      case 0:
        return cluster_.Launch(node);
      case 1:
        return cluster_.network.SetIsolated(node, true);
      case 2:
        return cluster_.network.SetLoss(50);
      case 3:
        if (Roll(2) == 0) {
          cluster_.fast.cut = true;
        } else {
          cluster_.fast.cut_ports.insert(absl::StrCat("fast", Roll(2)));
        }
        return;
      case 4:
        cluster_.slow.cut = true;
        return;
      case 5:
      case 6:
        ++(Roll(2) == 0 ? cluster_.fast : cluster_.slow).reads_to_flip;
        return;
      default:
        return;
    }
  }

  void Heal() {
    for (const char* node : kNodes) cluster_.network.SetIsolated(node, false);
    cluster_.network.SetLoss(0);
    for (SimWire* wire : {&cluster_.fast, &cluster_.slow}) {
      wire->cut = false;
      wire->cut_ports.clear();
      wire->reads_to_flip = 0;
    }
    cluster_.runtime.RunFor(absl::Seconds(20));
  }

  // Ranks on "a" and "b" push, and readers on "b" and "c" pull. Returns how many installed.
  int Step(uint64_t version) {
    std::list<SimClient> clients;
    std::vector<absl::StatusOr<uint64_t>> stages;
    stages.reserve(readers_.size());
    for (const Reader& reader : readers_) {
      stages.push_back(clients.emplace_back(cluster_, reader.node)
                           .Stage(reader.weights, {.version = version, .timeout = kTimeout}));
    }
    for (const int rank : {0, 1}) {
      clients.emplace_back(cluster_, rank == 0 ? "a" : "b")
          .Push(RankWeights(SmallModel(kRows), rank, 2).Fill(version),
                {.version = version, .rank = rank, .world_size = 2, .timeout = kTimeout})
          .IgnoreError();
    }

    const int before = installs_;
    auto client = clients.begin();
    for (size_t i = 0; i < readers_.size(); ++i, ++client) {
      Reader& reader = readers_[i];
      const bool installed = stages[i].ok() && client->Finish(*stages[i], reader.weights).ok();
      ++(installed ? installs_ : failed_pulls_);
      if (installed) reader.step = version;
      EXPECT_TRUE(reader.weights.Holds(reader.step)) << "at version " << version;  // WHOLE, CHECKED
    }
    return installs_ - before;
  }

  static Reader NewReader(const std::string& node, int rank) {
    Reader reader = {node, RankWeights(SmallModel(kRows, /*matrix_cut=*/1), rank, 2)};
    reader.weights.Fill(0);
    return reader;
  }

  SimCluster cluster_;
  std::array<Reader, 2> readers_ = {NewReader("b", 0), NewReader("c", 1)};
  int installs_ = 0;
  int failed_pulls_ = 0;
};

uint64_t TraceOf(uint64_t seed) {
  Storm storm(seed);
  storm.Run();
  return storm.trace();
}

TEST(ChaosTest, PromisesHoldUnderFaultsAndWorkResumes) {
  const uint64_t first = Setting("RDMAD_TEST_FIRST_SEED", 0);
  const uint64_t count = Setting("RDMAD_TEST_SEEDS", 100);
  int installs = 0;
  int failed_pulls = 0;
  for (uint64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message()
                 << "replay with RDMAD_TEST_FIRST_SEED=" << seed << " RDMAD_TEST_SEEDS=1");
    Storm storm(seed);
    storm.Run();
    installs += storm.installs();
    failed_pulls += storm.failed_pulls();
  }
  if (count < 10) return;
  // The faults must bite, yet not so hard that there are no installs to check.
  EXPECT_GT(failed_pulls, installs / 20);
  EXPECT_GT(installs, failed_pulls);
}

TEST(ChaosTest, ASeedReplaysExactly) {
  for (const uint64_t seed : {1, 2, 3}) {
    const uint64_t trace = TraceOf(seed);
    std::cout << "seed " << seed << " has trace " << trace
              << '\n';  // A system test compares processes.
    EXPECT_NE(TraceOf(seed + 100), trace);
    EXPECT_EQ(TraceOf(seed), trace);
  }
}

}  // namespace
}  // namespace rdmad::test
