// Times the planner actor on the plans of one inference node, and prints JSON.

#include "daemon/plan/planner.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/numbers.h"
#include "common/check.h"
#include "common/clock.h"
#include "daemon/plan/documents.h"
#include "tests/sim/sim_cluster.h"
#include "tests/support/daemon_names.h"
#include "tests/support/moe_job.h"

namespace {

// Only one thread allocates.
size_t heap_bytes = 0;
size_t peak_heap_bytes = 0;

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  void* block = std::malloc(size);
  if (block == nullptr) throw std::bad_alloc();
  heap_bytes += malloc_usable_size(block);
  peak_heap_bytes = std::max(peak_heap_bytes, heap_bytes);
  return block;
}
[[gnu::noinline]] void operator delete(void* block) noexcept {
  heap_bytes -= malloc_usable_size(block);
  std::free(block);
}
void operator delete(void* block, size_t /*size*/) noexcept { operator delete(block); }

namespace rdmad::test {
namespace {

// A node that has been given every document, and has read none.
class InferenceNode {
 public:
  explicit InferenceNode(const MoeJob& job) : node_(cluster_.node("catalog")) {
    const auto layout_of = [&](int rank) {
      const LayoutRef layout = *Layout::Parse(Document(job.model.Serialise(job.Trainer(rank))));
      return PartLayout::Generalise(*layout, rank, job.trainers)->document;
    };
    // FSDP's ranks have one layout between them. The manifest would find a gap if they did not.
    const bool alike = job.scheme == MoeJob::Scheme::kFsdpToTp;
    for (int rank = 0; rank < job.trainers; ++rank) {
      parts_.push_back({alike && rank > 0 ? parts_[0].id : Add(layout_of(rank))});
    }
    if (alike) RDMAD_CHECK(layout_of(job.trainers - 1)->id == parts_[0].id);
    for (int rank = 0; rank < kRanksOfNode; ++rank) {
      wants_.push_back(Add(std::make_shared<Document>(job.model.Serialise(job.Reader(rank)))));
    }
  }

  // Asks what a stage does, and holds on to nothing.
  PlanRef Plan(int rank) {
    const auto wants = Ask<LayoutRef>(&Planner::GetLayout, wants_[rank]);
    const auto manifest = Ask<ManifestRef>(&Planner::GetManifest, parts_);
    return Ask<PlanRef>(&Planner::GetPlan, manifest, wants,
                        std::vector(parts_.size(), Reach::kRemote), Arrangements());
  }

 private:
  ContentId Add(const DocumentRef& document) {
    node_.documents.Send(&Documents::Add, documents_.emplace_back(document), Reply<DocumentRef>());
    cluster_.runtime.RunFor(absl::Milliseconds(1));
    return document->id;
  }

  template <typename T, typename Method, typename... Args>
  T Ask(Method method, const Args&... args) {
    const auto ask = [&](Reply<T> reply) { node_.planner.Send(method, args..., std::move(reply)); };
    return cluster_.Await<T>(ask).value();
  }

  SimCluster cluster_{1};  // It runs the actors on this thread. The times taken here are real.
  const NodeHandle& node_;
  std::vector<DocumentRef> documents_;
  std::vector<LayoutSource> parts_;
  std::vector<ContentId> wants_;
};

double SecondsOf(absl::FunctionRef<void()> work) {
  const absl::Time start = MonotonicNow();
  work();
  return absl::ToDoubleSeconds(MonotonicNow() - start);
}

void Run(const MoeJob& job) {
  InferenceNode node(job);
  malloc_trim(0);  // A cold plan pays for fresh pages.
  const size_t before = peak_heap_bytes = heap_bytes;
  PlanRef plan;
  nlohmann::json result = {{"tensors", job.model.tensors().size()}};
  result["cold_seconds"] = SecondsOf([&] { plan = node.Plan(0); });
  result["peak_bytes"] = peak_heap_bytes - before;

  const uint64_t wanted = job.model.CountBytes(job.Reader(0));
  RDMAD_CHECK(std::reduce(plan->wanted_bytes.begin(), plan->wanted_bytes.end()) == wanted);
  size_t cuts = 0;
  for (const Piece& piece : plan->pieces) cuts += piece.cuts.size();
  result.update({{"wanted_bytes", wanted}, {"pieces", plan->pieces.size()}, {"cuts", cuts}});
  plan.reset();

  for (int rank = 1; rank < kRanksOfNode; ++rank) node.Plan(rank);
  result["node_bytes"] = heap_bytes - before;
  double slowest = 0;
  for (int rank = 0; rank < kRanksOfNode; ++rank) {
    slowest = std::max(slowest, SecondsOf([&] { node.Plan(rank); }));
  }
  result["repeated_seconds"] = slowest;
  std::cout << result << '\n';
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  using rdmad::test::MoeJob;
  const std::string layout = argc == 3 ? argv[1] : "";
  int layers = 0;
  if ((layout != "experts" && layout != "fsdp") || !absl::SimpleAtoi(argv[2], &layers) ||
      layers < 1) {
    std::cerr << "usage: planner_bench experts|fsdp LAYERS\n";
    return 2;
  }
  rdmad::test::Run(layout == "fsdp" ? MoeJob::FsdpToTp({layers})
                                    : MoeJob::ExpertParallel({layers}));
  return 0;
}
