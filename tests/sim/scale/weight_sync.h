#pragma once

#include <cstdint>
#include <vector>

#include "daemon/plan/document.h"
#include "rdmad/v1/daemon.pb.h"
#include "tests/sim/scale/bounds.h"
#include "tests/sim/scale/datacentre.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

// The ranks of a job, as clients of a simulated datacentre. They copy nothing in or out.
class WeightSync {
 public:
  // From when all trainer ranks seal their parts until the last reader has staged its pieces.
  struct Step {
    double seconds = 0;
    double commit_seconds = 0;  // The start of that.

    double catalog_seconds = 0;  // The control thread of the node that also hosts the catalog.

    // Each is of the node with the most, and the first is of the others.
    double control_seconds = 0;
    double engine_seconds = 0;  // Of its ports' threads together.
    double worker_seconds = 0;  // For each worker.
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
    uint64_t port_bytes = 0;

    // For each GPU, until the next step.
    double holder_gpu_waits = 0;
    double reader_gpu_waits = 0;
  };

  // `job` must outlive this.
  WeightSync(const MoeJob& job, const Hardware& hardware);

  const Bounds& bounds() const { return bounds_; }

  // The first also makes plans and links, and shows the holders what to arrange. Throws unless
  // every reader gets all that it wants, with no checksum failing.
  Step RunStep();

 private:
  struct Rank {
    const NodeHandle* node;
    uint64_t session;
    std::string gpu;
    ContentId layout;
    uint64_t request = 0;  // Its push or its stage.
    uint64_t wanted_bytes = 0;
    v1::EndPushRequest seal;
  };

  Rank NewRank(int node, int number);
  void BeginPushes();
  void HashBlocks(int rank, const v1::BeginPushResponse& loan);
  void BeginStages();
  void Transfer(Step& step);
  void Release();
  void Audit(Step& step);
  void CountGpuWaits(int node, const Datacentre::Usage& usage, Step& step) const;

  // Calls `on_answer(response)` in its own time, which Await waits for.
  template <typename Response, typename Request, typename Handler>
  void Ask(const NodeHandle& node, const Request& request, Handler on_answer);
  void Await();

  const MoeJob& job_;
  const Bounds bounds_;
  const int trainer_nodes_;
  const int nodes_;
  const int workers_;
  size_t unanswered_ = 0;
  absl::Status failure_;
  Datacentre datacentre_;
  std::vector<Rank> trainers_;
  std::vector<Rank> readers_;
  std::vector<DocumentRef> wants_;  // Of one replica.
  uint64_t version_ = 0;
};

}  // namespace rdmad::test
