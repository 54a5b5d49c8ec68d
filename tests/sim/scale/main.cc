// Simulates some steps of a job, and prints the last as JSON.

#include <sys/resource.h>

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tests/sim/scale/weight_sync.h"

namespace rdmad::test {
namespace {

constexpr const char* kUsage =
    "usage: scale_sim experts|fsdp|fan-out|dense [layers=N] [nodes=N] [replica=N] [workers=N] "
    "[gpus=N] [steps=N] [turn=MICROSECONDS]\n"
    "`nodes` counts the inference nodes of a fan-out, and `replica` those of each replica.\n"
    "With gpus=0, weights are in host memory. `turn` is charged for each wait for a GPU.\n";

nlohmann::json Simulate(const MoeJob& job, const Hardware& hardware, int steps) {
  WeightSync sync(job, hardware);
  for (int i = 1; i < steps; ++i) sync.RunStep();
  const WeightSync::Step step = sync.RunStep();
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return {{"tensors", job.model.tensors().size()},
          {"model_bytes", sync.bounds().model_bytes},
          {"link_bound_seconds", sync.bounds().link_seconds},
          {"seconds", step.seconds},
          {"ratio", step.seconds / sync.bounds().link_seconds},
          {"commit_seconds", step.commit_seconds},
          {"catalog_seconds", step.catalog_seconds},
          {"control_seconds", step.control_seconds},
          {"engine_seconds", step.engine_seconds},
          {"worker_seconds", step.worker_seconds},
          {"sent_bytes", step.sent_bytes},
          {"received_bytes", step.received_bytes},
          {"port_bytes", step.port_bytes},
          {"holder_gpu_waits", step.holder_gpu_waits},
          {"reader_gpu_waits", step.reader_gpu_waits},
          {"real_peak_bytes", usage.ru_maxrss * kKiB}};
}

// Returns false if the arguments make no sense.
bool Run(const std::string& name, std::span<char*> settings) {
  MoeModel::Size size;
  Hardware hardware;
  int nodes = 256;
  int replica = 16;
  int steps = 3;
  int turn = static_cast<int>(absl::ToInt64Microseconds(hardware.gpu_wait));
  const std::map<std::string, int*> numbers = {
      {"layers", &size.layers}, {"nodes", &nodes},     {"steps", &steps},
      {"turn", &turn},          {"replica", &replica}, {"workers", &hardware.workers},
      {"gpus", &hardware.gpus}};
  for (const char* setting : settings) {
    const std::pair<std::string, std::string> sides = absl::StrSplit(setting, '=');
    const auto number = numbers.find(sides.first);
    if (number == numbers.end() || !absl::SimpleAtoi(sides.second, number->second)) return false;
    if (*number->second < (sides.first == "gpus" ? 0 : 1)) return false;
  }
  hardware.gpu_wait = absl::Microseconds(turn);
  std::optional<MoeJob> job;
  if (name == "dense") job.emplace(MoeJob::Dense());
  if (name == "experts") job.emplace(MoeJob::ExpertParallel(size));
  if (name == "fsdp") job.emplace(MoeJob::FsdpToTp(size));
  if (name == "fan-out") job.emplace(MoeJob::FanOut(size, nodes, replica));
  if (job) std::cout << Simulate(*job, hardware, steps) << '\n';
  return job.has_value();
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) try {
  if (argc >= 2 && rdmad::test::Run(argv[1], {argv + 2, argv + argc})) return 0;
  std::cerr << rdmad::test::kUsage;
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
