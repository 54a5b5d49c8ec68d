#include "tests/sim/storm.h"

#include <algorithm>
#include <array>
#include <list>

#include "absl/strings/str_cat.h"
#include "daemon/base/log.h"
#include "tests/sim/faults.h"
#include "tests/sim/sim_client.h"

namespace rdmad::test {
namespace {

constexpr uint64_t kSteps = 6;
constexpr absl::Duration kTimeout = absl::Seconds(20);
constexpr std::array kTrainers = {"a", "b"};
// Their default budgets hold nothing, one page, two, or several versions.
constexpr std::array<uint64_t, 5> kGpuSizesMiB = {16, 20, 20, 40, 160};
constexpr std::array kWorkers = {"a", "b", "r1", "r2", "r3"};
constexpr std::array kReplicas = {"r1", "r2", "r3"};  // They want the same, and so form lines.

// Most storms move one small piece from each trainer. Some move a few batches.
std::vector<TensorPlan> Model(int64_t wide_rows, int matrix_cut) {
  std::vector<TensorPlan> model = SmallModel(200, matrix_cut);
  for (int i = 0; wide_rows > 0 && i < 6; ++i)
    model.push_back({absl::StrCat("wide", i), {wide_rows, 256}});
  // Between steps, a piece may then be the same, a delta or all new.
  constexpr std::array<uint32_t, 9> kChangeOneIn = {50, 10, 0, 0, 1, 1, 50, 10, 5};
  for (size_t i = 0; i < model.size(); ++i) model[i].change_one_in = kChangeOneIn.at(i);
  return model;
}

class Storm {
 public:
  explicit Storm(uint64_t seed)
      : cluster_(seed),
        has_gpus_(Roll(4) == 0),
        large_(Roll(has_gpus_ ? 4 : 16) == 0),
        faults_(cluster_, {"catalog", "a", "b", "r1", "r2", "r3"}) {}

  StormResult Run() {
    StormResult result;
    try {
      Start();
      uint64_t version = 1;
      for (; version <= kSteps; ++version) {
        ScheduleFaults();
        Step(version);
        if (Roll(3) != 0) faults_.Heal();
      }
      faults_.Heal();
      Step(version);  // Everyone is spared, so everyone must install.
      RequireBaseline();
    } catch (const std::exception& error) {
      result.breach = error.what();
    }
    result.trace = cluster_.runtime.trace();
    result.counts = counts_;
    return result;
  }

 private:
  struct Reader {
    std::string node;
    RankWeights weights;
    uint64_t holds = 0;  // The version that it last installed.
    std::optional<int> gpu;
  };
  // One pull, from a client of its own.
  struct Pull {
    Pull(SimCluster& cluster, Reader& who) : reader(who), client(cluster, who.node) {
      if (who.gpu) client.UseGpu(*who.gpu);
    }

    Reader& reader;
    SimClient client;
    absl::StatusOr<uint64_t> stage;
    absl::StatusOr<v1::Staged> staged;
  };

  uint64_t Roll(uint64_t sides) { return cluster_.runtime.Random() % sides; }

  void Start() {
    // With little memory, copies are evicted and their segments are used again.
    if (Roll(3) == 0)
      cluster_.defaults.host_memory_bytes = 4 * RankWeights(Model(wide_rows_, 0)).size_bytes();
    if (Roll(4) == 0) cluster_.defaults.rate_limit = large_ ? 2e7 : 2e6;
    if (Roll(2) == 0) cluster_.defaults.delta = DeltaMode::kAlways;
    if (Roll(4) == 0) cluster_.fast.registrable_bytes = Roll(3) * 2 * kMiB;
    cluster_.fast.reaches_gpus = has_gpus_ && Roll(4) != 0;
    for (const char* node : kWorkers) {
      if (has_gpus_) cluster_.AddGpus(node, 2, kGpuSizesMiB.at(Roll(kGpuSizesMiB.size())) * kMiB);
      cluster_.Launch(node);
    }
    for (const char* node : kWorkers) cluster_.AwaitReady(node);
    readers_.push_back({"b", RankWeights(Model(wide_rows_, 1), 0, 2)});
    for (const char* node : kReplicas)
      readers_.push_back({node, RankWeights(Model(wide_rows_, 1), 1, 2)});
    if (has_gpus_)
      readers_.push_back({"r1", RankWeights(Model(wide_rows_, 1), 1, 2)});  // It shares.
    for (Reader& reader : readers_) {
      reader.weights.Fill(0);
      if (has_gpus_ && Roll(8) != 0) reader.gpu = static_cast<int>(Roll(2));
    }
    latecomer_.weights.Fill(0);
  }

  // Most land within the step, which takes some tens of milliseconds.
  void ScheduleFaults() {
    const bool only_replicas = Roll(2) == 0;
    for (uint64_t count = Roll(4); count > 0; --count) {
      timers_.emplace_back(
          cluster_.runtime, cluster_.runtime.Later(absl::Milliseconds(80), [this, only_replicas] {
            if (has_gpus_ && Roll(3) == 0) return faults_.HurtGpu(kWorkers[Roll(kWorkers.size())]);
            only_replicas ? faults_.Hurt(kReplicas[Roll(kReplicas.size())]) : faults_.InjectAny();
          }));
    }
  }

  void Step(uint64_t version) {
    LogInfo("step %d", version);
    std::list<Pull> pulls;
    for (Reader& reader : readers_) Begin(pulls, reader, version);
    std::list<SimClient> trainers;
    const bool pushed = Push(trainers, version);
    if (!pulls.empty() && Roll(6) == 0)
      pulls.erase(std::next(pulls.begin(), static_cast<int>(Roll(pulls.size()))));
    Await(pulls);
    for (Pull& pull : pulls) {
      const bool spared = pushed && faults_.Spared(pull.reader.node) && faults_.Spared("catalog") &&
                          faults_.Spared("a") && faults_.Spared("b");
      Require(pull.staged.ok() || !spared, version > kSteps ? "BOUNDED" : "ALONE",
              "no fault touched ", pull.reader.node, " or the trainers, yet ",
              pull.staged.status().message());
    }
    timers_.clear();

    // A loan from the step before has had its chance to be reused (PINNED).
    for (Pull& pull : std::exchange(held_, {})) Install(pull, "PINNED");
    if (!pulls.empty() && version < kSteps && Roll(3) == 0)
      held_.splice(held_.end(), pulls, std::prev(pulls.end()));
    for (Pull& pull : pulls) Install(pull, "CHECKED");
    // While a GPU has clients, its extents stay until the next step needs their room.
    staying_.clear();
    if (has_gpus_ && version <= kSteps && Roll(2) == 0) {
      for (Pull& pull : pulls) {
        if (pull.stage.ok()) pull.client.Release(*pull.stage);
      }
      staying_ = std::move(pulls);
    }
    if (version <= kSteps && Roll(5) == 0) JoinLate();
    CheckNodes();
  }

  void Begin(std::list<Pull>& pulls, Reader& reader, std::optional<uint64_t> version) {
    if (!cluster_.IsRunning(reader.node)) return;
    Pull& pull = pulls.emplace_back(cluster_, reader);
    pull.stage = pull.client.Stage(reader.weights, {.version = version, .timeout = kTimeout});
  }

  // Returns false if a trainer died on purpose.
  bool Push(std::list<SimClient>& trainers, uint64_t version) {
    const int dying_rank = version <= kSteps ? static_cast<int>(Roll(24)) : -1;
    for (int rank = 0; rank < 2; ++rank) {
      if (!cluster_.IsRunning(kTrainers[rank])) continue;
      SimClient& trainer = trainers.emplace_back(cluster_, kTrainers[rank]);
      if (has_gpus_) trainer.UseGpu(0);
      trainer.arranges = Roll(8) != 0;
      trainer.hashes = Roll(8) != 0;
      const absl::StatusOr<uint64_t> push = trainer.BeginPush(
          RankWeights(Model(wide_rows_, 0), rank, 2).Fill(version),
          {.version = version, .rank = rank, .world_size = 2, .timeout = kTimeout});
      // A rank whose snapshot has failed gives up.
      if (rank == dying_rank || (!push.ok() && has_gpus_)) {
        trainers.pop_back();
      } else if (push.ok()) {
        trainer.Seal(*push).IgnoreError();
      }
    }
    return dying_rank != 0 && dying_rank != 1;
  }

  void Await(std::list<Pull>& pulls) {
    const absl::Time deadline = cluster_.runtime.Now() + kTimeout + absl::Seconds(1);
    for (Pull& pull : pulls) {
      pull.staged = pull.stage.ok() ? pull.client.WaitStaged(*pull.stage) : pull.stage.status();
      Require(cluster_.runtime.Now() < deadline, "BOUNDED", "a pull outlived its timeout");
    }
  }

  // Returns whether it did. `promise` is the one that wrong bytes would break.
  bool Install(Pull& pull, const char* promise) {
    Reader& reader = pull.reader;
    if (!pull.staged.ok() || !pull.client.Install(*pull.staged, reader.weights).ok()) {
      ++counts_.failed_pulls;
      Require(reader.weights.Holds(reader.holds), "WHOLE", "a failed pull wrote to ", reader.node);
      return false;
    }
    ++counts_.installs;
    reader.holds = pull.staged->version();
    Require(reader.weights.Holds(reader.holds), promise, reader.node,
            " installed wrong bytes as version ", reader.holds);
    bool relayed = false;
    for (const v1::Route& route : pull.staged->routes()) {
      Require(route.transport() != "slow" || !route.fallback_cause().empty(), "LOUD", reader.node,
              " stepped down for no stated reason");
      relayed = relayed || std::ranges::count(kReplicas, route.node()) > 0;
    }
    const bool all_remote = !pull.staged->bytes_by_transport().contains("shm");
    counts_.delta_installs +=
        all_remote && pull.staged->wire_bytes() < reader.weights.size_bytes() / 2 ? 1 : 0;
    counts_.gpu_installs += pull.client.gpu_bytes() > 0 ? 1 : 0;
    counts_.spilled_installs +=
        reader.gpu && pull.client.gpu_bytes() < reader.weights.size_bytes() ? 1 : 0;
    counts_.relayed_installs += relayed ? 1 : 0;
    return true;
  }

  // With a layout of its own, and a trainer's node gone.
  void JoinLate() {
    faults_.Crash(kTrainers[Roll(2)]);
    cluster_.runtime.RunFor(absl::Milliseconds(Roll(600)));
    std::list<Pull> pulls;
    Begin(pulls, latecomer_, std::nullopt);
    Await(pulls);
    for (Pull& pull : pulls) counts_.orphan_installs += Install(pull, "CHECKED") ? 1 : 0;
  }

  void CheckNodes() {
    for (const SimWire* wire : {&cluster_.fast, &cluster_.slow}) {
      Require(wire->overlapping_reads == 0, "PINNED", "two reads had one target at once");
    }
    for (const std::string& node : cluster_.ListRunning()) {
      const StatusReport status = cluster_.Status(node);
      Require(status.memory().used_bytes() + status.memory().free_bytes() <=
                  status.memory().budget_bytes(),
              "BOUNDED", node, " is over its budget");
      for (const StatusReport::Memory& gpu : status.gpus()) {
        Require(gpu.used_bytes() + gpu.free_bytes() <= gpu.budget_bytes(), "BOUNDED", gpu.gpu(),
                " is over its budget");
      }
      for (const StatusReport::Actor& actor : status.actors()) {
        Require(actor.last_failure().empty() || actor.last_failure() == Faults::kActorFailure,
                "ALONE", actor.name(), " of ", node, " failed: ", actor.last_failure());
      }
    }
  }

  void RequireBaseline() {
    const absl::Status removed = cluster_.Remove("a");
    Require(removed.ok(), "BOUNDED", removed.message());
    cluster_.runtime.RunFor(kLeaseLifetime + absl::Seconds(1));
    for (const std::string& node : cluster_.ListRunning()) {
      const StatusReport status = cluster_.Status(node);
      Require(status.leases().empty(), "BOUNDED", node, " still has a lease out");
      Require(status.memory().used_bytes() == 0, "BOUNDED", node, " still has memory in use");
      for (const std::shared_ptr<SimGpu>& gpu : cluster_.gpus[node]) {
        Require(gpu->allocated_bytes == 0 && gpu->daemon_contexts == 0, "BOUNDED", gpu->info.uuid,
                " is still taken");
      }
    }
  }

  SimCluster cluster_;
  const bool has_gpus_;
  const bool large_;
  const int64_t wide_rows_ = (large_ ? 1024 : 0) * (has_gpus_ ? 2 : 1);  // To spill from a page.
  Faults faults_;
  std::list<Reader> readers_;
  Reader latecomer_ = {"catalog", RankWeights(Model(wide_rows_, 1), 1, 3)};
  std::list<Pull> held_;
  std::list<Pull> staying_;
  std::vector<Timer> timers_;
  StormCounts counts_;
};

}  // namespace

StormCounts& StormCounts::operator+=(const StormCounts& other) {
  installs += other.installs;
  failed_pulls += other.failed_pulls;
  relayed_installs += other.relayed_installs;
  delta_installs += other.delta_installs;
  gpu_installs += other.gpu_installs;
  spilled_installs += other.spilled_installs;
  orphan_installs += other.orphan_installs;
  restarts += other.restarts;
  rivals += other.rivals;
  return *this;
}

StormResult RunStorm(uint64_t seed) { return Storm(seed).Run(); }

}  // namespace rdmad::test
