#pragma once

#include <gmock/gmock.h>

#include "tests/sim/sim_client.h"
#include "tests/support/matchers.h"

namespace rdmad::test {

// Nodes "a" and "b" beside the catalog's. Each test runs under several seeds, since the order of
// events is the point.
class SimTest : public testing::TestWithParam<int> {
 protected:
  static constexpr int64_t kRows = 200;  // About 200 KiB in all.

  SimTest() {
    cluster.Start("a");
    cluster.Start("b");
  }

  // A rank's rows, with the values of `step`.
  static RankWeights Weights(uint64_t step, int rank = 0, int world_size = 1,
                             int64_t rows = kRows) {
    RankWeights weights(SmallModel(rows), rank, world_size);
    weights.Fill(step);
    return weights;
  }

  // Commits a version, with the values of its own number, from a client that then leaves.
  absl::Status Publish(const std::string& node, uint64_t version, const std::string& run = "",
                       int64_t rows = kRows) {
    return SimClient(cluster, node)
        .PushAndCommit(Weights(version, 0, 1, rows), {.version = version, .run = run});
  }

  // Pulls, with columns cut, and says whether that gave the values of `step`.
  testing::AssertionResult PullGives(const std::string& node, uint64_t step,
                                     const PullOptions& options = {}) {
    const RankWeights into(SmallModel(kRows, /*matrix_cut=*/1), 1, 2);
    const absl::StatusOr<v1::Staged> pulled = SimClient(cluster, node).Pull(into, options);
    if (!pulled.ok()) return Succeeds(pulled);
    return testing::AssertionResult(into.Holds(step)) << "got version " << pulled->version();
  }

  absl::Status PullError(const std::string& node, const PullOptions& options = {}) {
    return SimClient(cluster, node).Pull(Weights(0), options).status();
  }

  // The simulated time that `work` takes.
  absl::Duration Time(absl::FunctionRef<void()> work) {
    const absl::Time start = cluster.runtime.Now();
    work();
    return cluster.runtime.Now() - start;
  }

  uint64_t UsedBytes(const std::string& node) {
    cluster.runtime.RunFor(absl::Milliseconds(100));
    return cluster.Status(node).memory().used_bytes();
  }

  SimCluster cluster{static_cast<uint64_t>(GetParam())};
};

inline auto Seeds() { return testing::Range(0, 4); }

}  // namespace rdmad::test
