#include "daemon/transfer/landing_pool.h"

namespace rdmad {

LandingPool::LandingPool(std::shared_ptr<Mailbox> owner)
    : Activity(std::move(owner)), slots_(Callback<size_t>([this](size_t slot) {
        slots_.Return(slot);
        Serve();
      })) {}

void LandingPool::Take(uint64_t size_bytes, Reply<Slice> reply) {
  waiting_.emplace_back(size_bytes, std::move(reply));
  Serve();
}

void LandingPool::Serve() {
  for (; !waiting_.empty() && slots_.free_slots() > 0; waiting_.pop_front()) {
    auto& [size_bytes, reply] = waiting_.front();
    if (!reply.abandoned()) reply(slots_.Take(size_bytes));
  }
}

}  // namespace rdmad
