// storm COUNT [FIRST_SEED [PROMISE]]
//
// Runs that many seeds of the simulation, and stops at the first that breaks a promise, or that
// one: a planted bug may break others sooner. RDMAD_LOG_LEVEL=info shows the faults and the nodes'
// logs.

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "tests/sim/storm.h"

int main(int argc, char** argv) {
  uint64_t count = 0;
  uint64_t first = 0;
  if (argc < 2 || argc > 4 || !absl::SimpleAtoi(argv[1], &count) ||
      (argc >= 3 && !absl::SimpleAtoi(argv[2], &first))) {
    absl::FPrintF(stderr, "Usage: storm COUNT [FIRST_SEED [PROMISE]]\n");
    return 2;
  }
  const std::string promise = argc == 4 ? argv[3] : "";
  rdmad::test::StormCounts counts;
  uint64_t trace = 0;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    for (const auto run : {rdmad::test::RunStorm, rdmad::test::RunJobs}) {
      const rdmad::test::StormResult result = run(seed);
      if (!result.breach.empty() && result.breach.starts_with(promise)) {
        absl::PrintF("Seed %d broke %s\nReplay it with: RDMAD_LOG_LEVEL=info ./dev sim 1 %d\n",
                     seed, result.breach, seed);
        return 1;
      }
      counts += result.counts;
      trace ^= result.trace;
    }
  }
  absl::PrintF(
      "%d seeds from %d held: %d installs (%d relayed, %d from deltas, %d from GPUs, %d that had "
      "spilled, %d after a trainer's node had gone), %d failed pulls; %d restarts and %d rivals of "
      "jobs; trace %x\n",
      count, first, counts.installs, counts.relayed_installs, counts.delta_installs,
      counts.gpu_installs, counts.spilled_installs, counts.orphan_installs, counts.failed_pulls,
      counts.restarts, counts.rivals, trace);

  // The faults must bite, yet not so hard that there are no installs to check.
  const bool is_telling =
      counts.failed_pulls > counts.installs / 20 && counts.installs > counts.failed_pulls &&
      counts.relayed_installs > counts.installs / 10 &&
      counts.delta_installs > counts.installs / 10 && counts.orphan_installs > 0 &&
      counts.gpu_installs > counts.installs / 20 &&
      counts.spilled_installs > counts.installs / 100 && counts.restarts > count &&
      counts.rivals > count / 2;
  if (is_telling || count < 100) return 0;
  absl::PrintF("That mix of outcomes shows too little; look at the faults\n");
  return 1;
}
