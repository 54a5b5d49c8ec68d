// Steps of a training loop, from trainer processes that hold dimension-0 shards to as many
// inference processes that hold tensor-parallel ones. Every byte is compared after each.
//
//   workload_bench TRAINER_SOCKET INFERENCE_SOCKET [SETTING=NUMBER...]
//
// With no settings it is the reference workload: Qwen3-0.6B's shapes in bf16, on two ranks each.
//
//   layers=N             That many of its layers, and no embedding.
//   tensors=N elements=M That many vectors instead.
//   change_one_in=N      Of the elements, at each step. By default all change.
//   ask_first=1          Readers ask for each version before its push, and not at the same time.
//   rest_ms=N            Of idleness before each push, once its weights are made.
//   ranks=N steps=N
//
// Prints JSON with one record for each step.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/status.h"
#include "tests/support/rank_weights.h"

namespace rdmad::test {
namespace {

constexpr int kMaxRanks = 2;
constexpr int kMaxSteps = 10'000;

using Settings = std::map<std::string, int>;

// In memory that all the processes share.
struct Scoreboard {
  struct Rank {
    absl::Time push_started, push_ended, install_started, install_ended;
    double install_seconds;
    uint64_t wire_bytes;
    std::array<char, 16> transport;
  };

  pthread_barrier_t barrier;
  std::array<std::array<Rank, kMaxRanks>, kMaxSteps> steps;
};

std::vector<TensorPlan> ChooseModel(const Settings& settings, bool tensor_parallel) {
  std::vector<TensorPlan> model = Qwen3(tensor_parallel);
  if (const int layers = settings.at("layers")) model = Qwen3Layers(tensor_parallel, layers);
  if (settings.at("tensors") > 0) model.clear();
  for (int i = 0; i < settings.at("tensors"); ++i) {
    model.push_back({absl::StrCat("model.experts.", i, ".weight"), {settings.at("elements")}});
  }
  for (TensorPlan& tensor : model) tensor.change_one_in = settings.at("change_one_in");
  return model;
}

absl::Status Train(const std::string& socket, const Settings& settings, int rank,
                   Scoreboard& board) {
  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect({.socket = socket}));
  RankWeights weights(ChooseModel(settings, false), rank, settings.at("ranks"));
  RDMAD_ASSIGN_OR_RETURN(const auto shards, PreparedShards::Create(weights.shards()));
  PushOptions options = {.rank = rank, .world_size = settings.at("ranks")};
  for (int step = 0; step < settings.at("steps"); ++step) {
    Scoreboard::Rank& record = board.steps[step][rank];
    options.version = step + 1;
    weights.Fill(step + 1);
    absl::SleepFor(absl::Milliseconds(settings.at("rest_ms")));
    pthread_barrier_wait(&board.barrier);
    record.push_started = MonotonicNow();
    RDMAD_ASSIGN_OR_RETURN(const PushHandle push, client.Push("reference", shards, options));
    record.push_ended = MonotonicNow();
    RDMAD_RETURN_IF_ERROR(push.WaitCommitted());
    pthread_barrier_wait(&board.barrier);
  }
  return client.Close();
}

absl::Status Infer(const std::string& socket, const Settings& settings, int rank,
                   Scoreboard& board) {
  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect({.socket = socket}));
  const RankWeights weights(ChooseModel(settings, true), rank, settings.at("ranks"));
  RDMAD_ASSIGN_OR_RETURN(const auto shards, PreparedShards::Create(weights.shards()));
  const bool asks_first = settings.at("ask_first") != 0;
  for (int step = 0; step < settings.at("steps"); ++step) {
    Scoreboard::Rank& record = board.steps[step][rank];
    if (!asks_first) pthread_barrier_wait(&board.barrier);
    RDMAD_ASSIGN_OR_RETURN(Staged staged, client.Stage("reference", shards, {.version = step + 1}));
    if (asks_first) pthread_barrier_wait(&board.barrier);
    RDMAD_ASSIGN_OR_RETURN(const PullReport report, staged.Install());
    record.install_ended = MonotonicNow();
    std::ignore = Staged(std::move(staged));  // Releases it.
    record.install_seconds = report.install_seconds;
    record.install_started = record.install_ended - absl::Seconds(report.install_seconds);
    record.wire_bytes = report.wire_bytes;
    report.routes.at(0).transport.copy(record.transport.data(), record.transport.size() - 1);
    pthread_barrier_wait(&board.barrier);
    if (!weights.Holds(step + 1))
      return DataLoss("rank %d has wrong weights at step %d", rank, step + 1);
  }
  return absl::OkStatus();
}

template <typename Role>
pid_t Spawn(Role role, const std::string& socket, const Settings& settings, int rank,
            Scoreboard& board) {
  const pid_t child = fork();
  if (child != 0) return child;
  const absl::Status status = role(socket, settings, rank, board);
  if (!status.ok()) std::cerr << status << '\n';
  _exit(status.ok() ? 0 : 1);
}

nlohmann::json Summarise(std::span<const Scoreboard::Rank> ranks) {
  using Rank = Scoreboard::Rank;
  const auto most = [&](auto Rank::* field) { return std::ranges::max(ranks, {}, field).*field; };
  const absl::Time start = std::ranges::min(ranks, {}, &Rank::push_started).push_started;
  uint64_t wire_bytes = 0;
  for (const Rank& rank : ranks) wire_bytes += rank.wire_bytes;
  return {{"seconds", absl::ToDoubleSeconds(most(&Rank::install_ended) - start)},
          {"push_seconds", absl::ToDoubleSeconds(most(&Rank::push_ended) - start)},
          {"transfer_seconds",
           absl::ToDoubleSeconds(most(&Rank::install_started) - most(&Rank::push_ended))},
          {"install_seconds", most(&Rank::install_seconds)},
          {"wire_bytes", wire_bytes},
          {"transport", ranks.front().transport.data()}};
}

void Print(const Settings& settings, const Scoreboard& board) {
  uint64_t bytes = 0;
  const std::vector<TensorPlan> model = ChooseModel(settings, false);
  for (const TensorPlan& tensor : model)
    bytes += 2 * tensor.shape[0] * (tensor.shape.size() == 2 ? tensor.shape[1] : 1);
  nlohmann::json result = {{"tensors", model.size()}, {"bytes", bytes}};
  for (const auto& step : std::span(board.steps).first(settings.at("steps"))) {
    result["steps"].push_back(Summarise(std::span(step).first(settings.at("ranks"))));
  }
  std::cout << result << '\n';
}

int Run(const std::string& trainer_socket, const std::string& inference_socket,
        const Settings& settings) {
  void* shared =
      mmap(nullptr, sizeof(Scoreboard), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Scoreboard& board = *new (shared) Scoreboard();
  pthread_barrierattr_t across_processes;
  pthread_barrierattr_init(&across_processes);
  pthread_barrierattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board.barrier, &across_processes, 2 * settings.at("ranks"));

  std::set<pid_t> children;
  for (int rank = 0; rank < settings.at("ranks"); ++rank) {
    children.insert({Spawn(Train, trainer_socket, settings, rank, board),
                     Spawn(Infer, inference_socket, settings, rank, board)});
  }
  while (!children.empty()) {
    int status = 0;
    children.erase(wait(&status));
    if (status == 0) continue;
    for (const pid_t child : children)
      kill(child, SIGKILL);  // They would wait at the barrier for ever.
    return 1;
  }
  Print(settings, board);
  return 0;
}

std::optional<Settings> ReadSettings(std::span<char*> arguments) {
  Settings settings = {{"layers", 0},        {"tensors", 0}, {"elements", 1},  {"change_one_in", 1},
                       {"ranks", kMaxRanks}, {"steps", 8},   {"ask_first", 0}, {"rest_ms", 0}};
  for (const char* argument : arguments) {
    const std::pair<std::string, std::string> setting = absl::StrSplit(argument, '=');
    const auto known = settings.find(setting.first);
    if (known == settings.end() || !absl::SimpleAtoi(setting.second, &known->second) ||
        known->second < 0) {
      return std::nullopt;
    }
  }
  if (settings["ranks"] == 0 || settings["ranks"] > kMaxRanks || settings["steps"] > kMaxSteps)
    return std::nullopt;
  return settings;
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  if (const auto settings =
          argc < 3 ? std::nullopt : rdmad::test::ReadSettings({argv + 3, argv + argc})) {
    return rdmad::test::Run(argv[1], argv[2], *settings);
  }
  std::cerr << "usage: workload_bench TRAINER_SOCKET INFERENCE_SOCKET [SETTING=NUMBER...]\n";
  return 2;
}
