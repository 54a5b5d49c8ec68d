// The reference workload: Qwen3-0.6B's shapes in bf16, from two trainer processes that hold
// dimension-0 shards to two inference processes that hold tensor-parallel ones.
//
//   workload_bench TRAINER_SOCKET INFERENCE_SOCKET
//
// Prints JSON with one record for each step. Every byte changes between steps, and is compared.

#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/clock.h"
#include "common/status.h"
#include "tests/support/rank_weights.h"

namespace rdmad::test {
namespace {

constexpr int kRanks = 2;
constexpr int kSteps = 8;

// In memory that all four processes share.
struct Scoreboard {
  struct Step {
    std::array<absl::Time, kRanks> push_started, push_ended, install_ended;
    std::array<double, kRanks> install_seconds;
    std::array<char, 16> transport;
  };
  pthread_barrier_t barrier;
  std::array<Step, kSteps> steps;
};

absl::Status Train(const std::string& socket, int rank, Scoreboard& board) {
  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect({.socket = socket}));
  RankWeights weights(Qwen3(false), rank, kRanks);
  for (int step = 0; step < kSteps; ++step) {
    weights.Fill(step + 1);
    pthread_barrier_wait(&board.barrier);
    board.steps[step].push_started[rank] = MonotonicNow();
    RDMAD_RETURN_IF_ERROR(client
                              .Push("reference", weights.shards(),
                                    {.version = step + 1, .rank = rank, .world_size = kRanks})
                              .status());
    board.steps[step].push_ended[rank] = MonotonicNow();
    pthread_barrier_wait(&board.barrier);
  }
  return client.Close();
}

absl::Status Infer(const std::string& socket, int rank, Scoreboard& board) {
  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect({.socket = socket}));
  RankWeights weights(Qwen3(true), rank, kRanks);
  for (int step = 0; step < kSteps; ++step) {
    Scoreboard::Step& record = board.steps[step];
    pthread_barrier_wait(&board.barrier);
    RDMAD_ASSIGN_OR_RETURN(const PullReport report,
                           client.Pull("reference", weights.shards(), {.version = step + 1}));
    record.install_ended[rank] = MonotonicNow();
    record.install_seconds[rank] = report.install_seconds;
    if (rank == 0)
      report.routes.at(0).transport.copy(record.transport.data(), record.transport.size() - 1);
    pthread_barrier_wait(&board.barrier);
    if (!weights.Holds(step + 1))
      return DataLoss("rank %d has wrong weights at step %d", rank, step + 1);
  }
  return absl::OkStatus();
}

template <typename Role>
pid_t Spawn(Role role, const std::string& socket, int rank, Scoreboard& board) {
  const pid_t child = fork();
  if (child != 0) return child;
  const absl::Status status = role(socket, rank, board);
  if (!status.ok()) std::cerr << status << '\n';
  _exit(status.ok() ? 0 : 1);
}

void Print(const Scoreboard& board) {
  uint64_t bytes = 0;
  const std::vector<TensorPlan> model = Qwen3(false);
  for (const TensorPlan& tensor : model)
    bytes += 2 * tensor.shape[0] * (tensor.shape.size() == 2 ? tensor.shape[1] : 1);
  nlohmann::json result = {{"tensors", model.size()}, {"bytes", bytes}};
  for (const Scoreboard::Step& step : board.steps) {
    const absl::Time start = std::ranges::min(step.push_started);
    result["steps"].push_back(
        {{"seconds", absl::ToDoubleSeconds(std::ranges::max(step.install_ended) - start)},
         {"push_seconds", absl::ToDoubleSeconds(std::ranges::max(step.push_ended) - start)},
         {"install_seconds", std::ranges::max(step.install_seconds)},
         {"transport", step.transport.data()}});
  }
  std::cout << result << '\n';
}

int Run(const std::string& trainer_socket, const std::string& inference_socket) {
  void* shared =
      mmap(nullptr, sizeof(Scoreboard), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Scoreboard& board = *new (shared) Scoreboard();
  pthread_barrierattr_t across_processes;
  pthread_barrierattr_init(&across_processes);
  pthread_barrierattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board.barrier, &across_processes, 2 * kRanks);

  std::set<pid_t> children;
  for (int rank = 0; rank < kRanks; ++rank) {
    children.insert(
        {Spawn(Train, trainer_socket, rank, board), Spawn(Infer, inference_socket, rank, board)});
  }
  while (!children.empty()) {
    int status = 0;
    children.erase(wait(&status));
    if (status == 0) continue;
    for (const pid_t child : children)
      kill(child, SIGKILL);  // They would wait at the barrier for ever.
    return 1;
  }
  Print(board);
  return 0;
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  if (argc == 3) return rdmad::test::Run(argv[1], argv[2]);
  std::cerr << "usage: workload_bench TRAINER_SOCKET INFERENCE_SOCKET\n";
  return 2;
}
