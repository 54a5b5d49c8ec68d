#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/push/dependencies.h"
#include "daemon/push/maxima_pool.h"

namespace rdmad::push {

// This node as a hub: it pools the maxima of some tensors for all ranks of an attempt, and tells
// each rank the result for its own boxes. A replica may ask after all the others have been
// answered, so a pool lasts until its attempt is decided.
class MaximaHub final : public Activity {
 public:
  explicit MaximaHub(const Dependencies& deps) : Activity(deps.pushes.mailbox()), deps_(deps) {}

  void Pool(wire::PoolMaxima request, Reply<wire::Response> reply);
  void OnModelChanged(const catalog::ModelView& view);

 private:
  struct Waiter {
    MaximaPool::Question question;
    Reply<wire::Response> reply;
    Timer patience;
  };

  struct OpenPool {
    ModelKey model;
    wire::Attempt attempt;
    uint64_t revision = 0;  // An older record of the model cannot decide the attempt.
    MaximaPool maxima;
    std::list<Waiter> waiters;
    // In case this node never hears the outcome (BOUNDED).
    absl::Time expires = absl::InfinitePast();
    Timer expiry;
  };

  // Returns the attempt's pool, if the workspace has room to add `boxes` to it. A refusal leaves
  // nothing behind.
  absl::StatusOr<OpenPool*> Open(const wire::PoolMaxima& request, const std::vector<CutBox>& boxes);
  void Park(OpenPool& pool, MaximaPool::Question question, absl::Duration wait,
            Reply<wire::Response> reply);
  static void AnswerSettled(OpenPool& pool);

  const Dependencies& deps_;
  std::list<OpenPool> pools_;
};

}  // namespace rdmad::push
