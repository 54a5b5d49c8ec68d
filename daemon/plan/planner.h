#pragma once

#include <map>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/plan/layout_source.h"
#include "daemon/plan/lru_cache.h"
#include "daemon/plan/plan.h"
#include "daemon/plan/workspace.h"

namespace rdmad::plan {

class Documents;

// Parses layouts, and builds manifests and plans, on workers. Each result is made once and cached
// by content, so after its first step a training loop costs only look-ups. Refusals of bad input
// are cached too.
class Planner final : public Actor {
 public:
  Planner(const ActorRef<Planner>& address, ActorRef<Documents> documents, Workspace workspace);

  // `uploaded` is a client's v1::Layout. NOT_FOUND if the document is not here.
  void GetLayout(const ContentId& uploaded, Reply<LayoutRef> reply);
  // As GetLayout, for shards that are only compared, and never installed.
  void GetComparedLayout(const ContentId& uploaded, Reply<LayoutRef> reply);
  void GetPartIndex(const ContentId& uploaded, int rank, int world_size, Reply<PartIndexRef> reply);

  void GetManifest(const std::vector<LayoutSource>& by_rank, Reply<ManifestRef> reply);
  void GetPlan(const ManifestRef& manifest, const LayoutRef& wants,
               const std::vector<Reach>& reach_by_rank, const Arrangements& arrangements,
               Reply<PlanRef> reply);

 private:
  // A value that is being made.
  template <typename T>
  struct Job {
    std::vector<Reply<std::shared_ptr<const T>>> waiters;
    std::shared_ptr<const void> interest = std::make_shared<char>();
    Timer check;
  };

  // A cache in which concurrent requests for one key share one computation.
  template <typename T>
  struct Memo {
    Memo();
    LruCache<T> cache;
    LruCache<absl::Status> refusals;
    std::map<std::string, Job<T>> jobs;
  };

  // Calls `make(Reply<shared_ptr<const T>>)` unless the value is cached or being made.
  template <typename T, typename Make>
  void Memoise(Memo<T>& memo, const std::string& key, Reply<std::shared_ptr<const T>> reply,
               Make make);

  // Ends the job once every waiter has gone, so that it leaves the workers' queue (BOUNDED).
  template <typename T>
  void EndWhenAbandoned(Memo<T>& memo, const std::string& key);

  // Returns a reply that runs `work` on its value, on a worker, and answers `reply` with the
  // result.
  template <typename Input, typename T, typename Function>
  Reply<Input> Compute(Function work, Reply<T> reply);

  void GetPartLayout(const LayoutSource& source, Reply<PartLayoutRef> reply);
  void Share(const PartLayoutRef& layout, Reply<PartLayoutRef> reply);

  const ActorRef<Documents> documents_;
  const Workspace workspace_;
  Memo<Layout> layouts_;
  Memo<Layout> compared_layouts_;
  Memo<PartLayout> part_layouts_;
  Memo<PartIndex> part_indexes_;
  Memo<Manifest> manifests_;
  Memo<Plan> plans_;
};

}  // namespace rdmad::plan
