#include "daemon/push/maxima_hub.h"

#include <algorithm>
#include <utility>

#include "daemon/base/limits.h"

namespace rdmad::push {
namespace {

// The charge for an empty pool, which also bounds the number of pools.
constexpr uint64_t kBytesPerPool = 1 * kMiB;

absl::Duration ParseMillis(int64_t millis) {
  return std::clamp(absl::Milliseconds(millis), absl::ZeroDuration(), kMaxTimeout);
}

wire::Response AnswerTo(const MaximaPool::Question& question) {
  const std::vector<uint32_t> maxima = question.Answer();
  wire::Response response;
  response.mutable_pooled()->mutable_maxima()->Add(maxima.begin(), maxima.end());
  return response;
}

}  // namespace

void MaximaHub::Pool(wire::PoolMaxima request, Reply<wire::Response> reply) {
  auto parse = [bytes = std::move(*request.mutable_boxes())] { return CutBox::ParseAll(bytes); };
  auto add = [this, request = std::move(request),
              reply = std::move(reply)](absl::StatusOr<std::vector<CutBox>> boxes) mutable {
    if (!boxes.ok()) return reply(boxes.status());
    const absl::StatusOr<OpenPool*> opened = Open(request, *boxes);
    if (!opened.ok()) return reply(opened.status());
    OpenPool& pool = **opened;
    const uint64_t settled_before = pool.maxima.settled_scales();
    absl::StatusOr<MaximaPool::Question> question =
        pool.maxima.Add(request.rank(), request.push(), *std::move(boxes));
    if (pool.maxima.settled_scales() > settled_before) AnswerSettled(pool);
    if (!question.ok()) return reply(question.status());
    if (question->IsSettled()) return reply(AnswerTo(*question));
    Park(pool, *std::move(question), ParseMillis(request.wait_ms()), std::move(reply));
  };
  Offload(Work::kCompute, std::move(parse), Then<std::vector<CutBox>>(std::move(add)));
}

void MaximaHub::OnModelChanged(const catalog::ModelView& view) {
  pools_.remove_if([&](const OpenPool& pool) {
    return pool.model == view.key && view.record->revision() >= pool.revision &&
           catalog::OutcomeOf(*view.record, pool.attempt).has_value();
  });
}

absl::StatusOr<MaximaHub::OpenPool*> MaximaHub::Open(const wire::PoolMaxima& request,
                                                     const std::vector<CutBox>& boxes) {
  const ModelKey model = {request.name_space(), request.model()};
  auto pool = std::ranges::find_if(pools_, [&](const OpenPool& open) {
    return open.model == model && catalog::SameAttempt(open.attempt, request.attempt());
  });
  const bool is_new = pool == pools_.end();
  if (is_new) pool = pools_.insert(pool, {model, request.attempt(), request.revision()});

  uint64_t bytes = pool->maxima.MeasureGrowth(boxes);
  for (const OpenPool& open : pools_) {
    bytes += kBytesPerPool + open.model.name_space.size() + open.model.model.size() +
             open.attempt.ByteSizeLong() + open.maxima.size_bytes();
  }
  if (absl::Status fits = deps_.workspace.CheckFits(bytes, "pooling the maxima of FP8 blocks");
      !fits.ok()) {
    if (is_new) pools_.erase(pool);
    return fits;
  }
  // Twice the timeout, since the caller waits first for its maxima and then for the commit before
  // it aborts the attempt.
  pool->expires = std::max(pool->expires, Now() + (2 * ParseMillis(request.timeout_ms())));
  pool->expiry = At(pool->expires, [this, pool] { pools_.erase(pool); });
  return &*pool;
}

void MaximaHub::Park(OpenPool& pool, MaximaPool::Question question, absl::Duration wait,
                     Reply<wire::Response> reply) {
  const auto waiter =
      pool.waiters.insert(pool.waiters.end(), {std::move(question), std::move(reply)});
  waiter->patience = After(wait, [&pool, waiter] {
    wire::Response response;
    response.mutable_pooled()->set_lacking(waiter->question.DescribeLack());
    waiter->reply(std::move(response));
    pool.waiters.erase(waiter);
  });
}

void MaximaHub::AnswerSettled(OpenPool& pool) {
  for (auto waiter = pool.waiters.begin(); waiter != pool.waiters.end();) {
    if (waiter->question.IsSettled()) {
      waiter->reply(AnswerTo(waiter->question));
      waiter = pool.waiters.erase(waiter);
    } else {
      ++waiter;
    }
  }
}

}  // namespace rdmad::push
