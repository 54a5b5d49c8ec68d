#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/base/log.h"
#include "tests/sim/faults.h"
#include "tests/sim/sim_client.h"
#include "tests/sim/storm.h"

namespace rdmad::test {
namespace {

constexpr int kLives = 4;
constexpr absl::Duration kJobTimeout = absl::Seconds(15);
constexpr std::array kRankNodes = {"a", "b"};
constexpr std::array kServerNodes = {"a", "r1"};

// With no replicated tensor, whose checksums would give a mix of two jobs away.
RankWeights Share(int rank, int ranks) { return RankWeights({{"w", {8, 64}}}, rank, ranks); }

// No two steps of any two lives have the same values.
uint64_t ValuesOf(int life, uint64_t step) { return (static_cast<uint64_t>(life) * 32) + step; }

class Jobs {
 public:
  explicit Jobs(uint64_t seed)
      : cluster_(seed), faults_(cluster_, {"catalog", "a", "b", "r1"}), has_ids_(Roll(2) == 0) {}

  StormResult Run() {
    StormResult result;
    try {
      for (const char* node : {"a", "b", "r1"}) cluster_.Launch(node);
      for (const char* node : {"a", "b", "r1"}) cluster_.AwaitReady(node);
      for (life_ = 1; life_ <= kLives; ++life_) {
        Live();
        End();
      }
    } catch (const std::exception& error) {
      result.breach = error.what();
    }
    result.trace = cluster_.runtime.trace();
    result.counts = counts_;
    return result;
  }

 private:
  using Ranks = std::array<std::unique_ptr<SimProgram>, 2>;

  uint64_t Roll(uint64_t sides) { return cluster_.runtime.Random() % sides; }

  // As under torch.distributed, or else with nothing to tell one job from another.
  Ranks StartRanks(int life) {
    Ranks ranks;
    for (int rank = 0; rank < 2; ++rank) {
      ranks[rank] = std::make_unique<SimProgram>(cluster_, kRankNodes[rank],
                                                 has_ids_ ? absl::StrCat("job ", life) : "");
    }
    return ranks;
  }

  // Faults come in the middle. Daemons can tell jobs apart only by what they have seen of them.
  void Live() {
    LogInfo("life %d begins at step %d", life_, step_);
    ranks_ = StartRanks(life_);
    const bool is_new_job = servers_.empty();
    for (size_t i = 0; is_new_job && i < kServerNodes.size(); ++i) {
      servers_.push_back(std::make_unique<SimProgram>(cluster_, kServerNodes[i], ""));
    }
    Step(/*spared=*/true, /*by_number=*/!is_new_job || Roll(2) == 0);
    straggler_.reset();
    for (uint64_t count = Roll(3); count > 0; --count) {
      StepWithFault();
      faults_.Heal();
    }
    Step(/*spared=*/true);
    Step(/*spared=*/true);
    if (Roll(2) == 0) Rival();
    Step(/*spared=*/true);
  }

  // A step that ends sooner than the fault is due has none.
  void StepWithFault() {
    const Timer fault(cluster_.runtime, cluster_.runtime.Later(absl::Milliseconds(20),
                                                               [this] { faults_.InjectAny(); }));
    Step(/*spared=*/false);
  }

  void End() {
    ++counts_.restarts;
    const uint64_t last = step_ - 1;
    const bool resumes = Roll(2) == 0;
    const uint64_t ending = resumes ? 1 + Roll(2) : Roll(2);
    if (ending == 0) {
      for (const auto& rank : ranks_) rank->client.Leave();
    } else if (ending == 2) {  // One rank lives on, and pushes a step that the other never will.
      const int rank = static_cast<int>(Roll(2));
      ranks_[1 - rank].reset();
      Push(*ranks_[rank], rank, life_).IgnoreError();
      straggler_ = std::move(ranks_[rank]);
    }
    ranks_ = {};
    // A trainer resumes from an earlier checkpoint, or from the last. A whole job starts again.
    if (resumes) {
      step_ = Roll(2) == 0 ? last + 1 : last - 1 - Roll(2);
    } else {
      servers_.clear();
      step_ = std::array{uint64_t{1}, last, last + 1}[Roll(3)];
    }
    cluster_.runtime.RunFor(absl::Milliseconds(100));  // No process starts sooner.
  }

  // It comes while the loop is alive, with the loop's next number.
  void Rival() {
    ++counts_.rivals;
    const Ranks rivals = StartRanks(kLives + 1);
    for (int rank = 0; rank < 2; ++rank) {
      const absl::Status pushed = Push(*rivals[rank], rank, kLives + 1).status();
      Require(absl::IsFailedPrecondition(pushed), "CURRENT", "a rival's push gave ",
              pushed.ToString());
    }
  }

  absl::StatusOr<uint64_t> Push(SimProgram& program, int rank, int life) {
    if (!program.client.Reconnect()) return Unavailable("its node is down");
    RDMAD_ASSIGN_OR_RETURN(
        const uint64_t push,
        program.client.Push(
            Share(rank, 2).Fill(ValuesOf(life, step_)),
            {.version = step_, .rank = rank, .world_size = 2, .timeout = kJobTimeout}));
    Require(!program.client.Scribble(), "FROZEN", "rank ", rank, " wrote to its sealed part");
    return push;
  }

  // The servers ask first, as they do when they start sooner than the trainer.
  void Step(bool spared, bool by_number = true) {
    LogInfo("step %d", step_);
    std::vector<absl::StatusOr<uint64_t>> stages;
    stages.reserve(servers_.size());
    const PullOptions options = {.version = by_number ? std::optional(step_) : std::nullopt,
                                 .timeout = kJobTimeout};
    for (const auto& server : servers_) {
      stages.push_back(server->client.Reconnect() ? server->client.Stage(Share(0, 1), options)
                                                  : Unavailable("its node is down"));
    }
    const int first = static_cast<int>(Roll(2));
    for (const int rank : {first, 1 - first}) {
      cluster_.runtime.RunFor(absl::Milliseconds(Roll(20)));
      const absl::Status pushed = Push(*ranks_[rank], rank, life_).status();
      if (spared) refused_.Update(pushed);
    }
    for (size_t i = 0; i < servers_.size(); ++i) {
      const RankWeights into = Share(0, 1);
      const absl::StatusOr<v1::Staged> pulled =
          stages[i].ok() ? servers_[i]->client.Finish(*stages[i], into) : stages[i].status();
      if (pulled.ok()) CheckInstalled(into);
      if (spared) refused_.Update(pulled.status());
    }
    Require(refused_.ok(), "BOUNDED", "step ", step_, " of life ", life_, " had no fault, yet ",
            refused_.message());
    ++step_;
  }

  // Says which promise wrong values break, by whose they are.
  void CheckInstalled(const RankWeights& installed) const {
    if (installed.Holds(ValuesOf(life_, step_))) return;
    std::array<std::optional<uint64_t>, 2> values;
    const auto* rows = static_cast<const std::byte*>(installed.shards().front().data);
    for (int rank = 0; rank < 2; ++rank) {
      RankWeights half = Share(rank, 2);
      for (uint64_t candidate = 1; candidate < ValuesOf(kLives + 2, 0); ++candidate) {
        const void* expected = half.Fill(candidate).shards().front().data;
        if (std::memcmp(rows + (rank * half.size_bytes()), expected, half.size_bytes()) == 0) {
          values[rank] = candidate;
        }
      }
    }
    const std::string what = absl::StrCat("step ", step_, " of life ", life_, " got ");
    Require(values[0] && values[1], "FROZEN", what, "values that no trainer had at a push");
    Require(values[0] == values[1], "WHOLE", what, "half of one push and half of another");
    Require(false, "CURRENT", what, "the weights of another life, or step");
  }

  SimCluster cluster_;
  Faults faults_;
  const bool has_ids_;
  int life_ = 0;
  uint64_t step_ = 1;
  Ranks ranks_;
  std::unique_ptr<SimProgram> straggler_;
  std::vector<std::unique_ptr<SimProgram>> servers_;
  absl::Status refused_;  // The first failure in a step that had no fault.
  StormCounts counts_;
};

}  // namespace

StormResult RunJobs(uint64_t seed) { return Jobs(seed).Run(); }

}  // namespace rdmad::test
