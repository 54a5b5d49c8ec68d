#include "daemon/engine/throttle.h"

#include <algorithm>

namespace rdmad::engine {
namespace {

// Time lost to a late timer is made up in a burst of at most this long.
constexpr absl::Duration kLongestBurst = absl::Milliseconds(20);

}  // namespace

void Throttle::Take(const ModelKey& model, uint64_t size_bytes, Reply<void> reply) {
  if (!limits()) return reply(absl::OkStatus());
  Flow& flow = flows_.try_emplace(model, Flow{least_served_bytes_}).first->second;
  std::erase_if(flow.waiting, [](const auto& waiter) { return waiter.second.abandoned(); });
  flow.waiting.emplace_back(size_bytes, std::move(reply));
  Serve();
}

void Throttle::Serve() {
  while (!flows_.empty() && free_at_ <= Now()) {
    const auto next = std::ranges::min_element(
        flows_, {}, [](const auto& entry) { return entry.second.served_bytes; });
    Flow& flow = next->second;
    least_served_bytes_ = flow.served_bytes;
    if (flow.waiting.empty()) {
      flows_.erase(next);
      continue;
    }
    auto [size_bytes, reply] = std::move(flow.waiting.front());
    flow.waiting.pop_front();
    if (reply.abandoned()) continue;
    flow.served_bytes += size_bytes;
    free_at_ = std::max(free_at_, Now() - kLongestBurst) +
               absl::Seconds(static_cast<double>(size_bytes) / bytes_per_second_);
    reply(absl::OkStatus());
  }
  if (!flows_.empty()) timer_ = At(free_at_, [this] { Serve(); });
}

}  // namespace rdmad::engine
