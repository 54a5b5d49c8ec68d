// Times the verbs transport against a double that completes at once, with all of the process's
// threads on one core, and prints JSON.

#include <sched.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "common/check.h"
#include "common/clock.h"
#include "daemon/plan/piece.h"
#include "tests/support/daemon_names.h"
#include "tests/transports/instant_reader.h"

namespace rdmad::test {
namespace {

constexpr int kRounds = 5;
constexpr absl::Duration kRoundTime = absl::Milliseconds(400);
constexpr uint64_t kReadsBetweenClockChecks = 10'000;

// Threads that start later inherit it.
void PinToOneCore() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(sched_getcpu(), &cores);
  RDMAD_CHECK(sched_setaffinity(0, sizeof(cores), &cores) == 0);
}

nlohmann::json TimeRound(InstantReader& reader) {
  InstantReader::Cost total;
  absl::Duration elapsed;
  for (const absl::Time start = MonotonicNow(); elapsed < kRoundTime;
       elapsed = MonotonicNow() - start) {
    const InstantReader::Cost cost = reader.Read(kReadsBetweenClockChecks);
    total.requests += cost.requests;
    total.bytes += cost.bytes;
    total.allocations += cost.allocations;
  }
  return {{"seconds", absl::ToDoubleSeconds(elapsed)},
          {"requests", total.requests},
          {"bytes", total.bytes},
          {"allocations", total.allocations}};
}

void TimeReads(InstantReader::Shape shape) {
  PinToOneCore();
  InstantReader reader(shape);
  nlohmann::json result = {{"read_bytes", shape.read_bytes}};
  for (int round = 0; round < kRounds; ++round) result["rounds"].push_back(TimeRound(reader));
  std::cout << result << '\n';
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  rdmad::test::InstantReader::Shape shape = {.read_bytes = rdmad::kMaxPieceBytes};
  if (argc < 2 || argc > 3 || !absl::SimpleAtoi(argv[1], &shape.reads_in_flight) ||
      (argc == 3 && !absl::SimpleAtoi(argv[2], &shape.read_bytes)) || shape.reads_in_flight < 1 ||
      shape.read_bytes == 0) {
    std::cerr
        << "usage: verbs_bench READS_IN_FLIGHT [READ_BYTES]\nA read is a whole piece by default.\n";
    return 2;
  }
  rdmad::test::TimeReads(shape);
  return 0;
}
