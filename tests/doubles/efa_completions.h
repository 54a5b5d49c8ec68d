#pragma once

#include <infiniband/efadv.h>

#include <atomic>
#include <deque>

#include "tests/doubles/efa_wire.h"

namespace rdmad::doubles::efa {

inline constexpr uint16_t kUnknownSender = 0xFFFF;

struct Completion {
  uint64_t id = 0;
  uint32_t queue_pair = 0;
  Outcome outcome = Outcome::kDone;
  ibv_wc_opcode opcode = IBV_WC_SEND;  // Also for a read, as in rdma-core 44.
  uint32_t size_bytes = 0;
  Place sender;
  uint16_t sender_handle = kUnknownSender;
};

struct CompletionQueue : ibv_cq_ex, efadv_cq {
  void Add(const Completion& completion);  // Under the lock.

  std::array<void*, 4> later_calls = {};  // Those of an efadv_cq newer than the header's.
  std::deque<Completion> waiting;
  std::atomic<bool> is_empty = true;  // So that an idle poll needs no lock.
  Completion current;
  int queue_pairs = 0;
};

inline CompletionQueue& QueueOf(ibv_cq* cq) {
  return *static_cast<CompletionQueue*>(reinterpret_cast<ibv_cq_ex*>(cq));
}

}  // namespace rdmad::doubles::efa
