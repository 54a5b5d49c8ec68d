// EFA: extended completion queues.

#include "tests/doubles/efa_completions.h"

#include <algorithm>
#include <cerrno>

namespace rdmad::doubles::efa {
namespace {

const Completion& Current(ibv_cq_ex* cq) { return static_cast<CompletionQueue*>(cq)->current; }

int Advance(ibv_cq_ex* cq) {
  auto& queue = *static_cast<CompletionQueue*>(cq);
  if (queue.is_empty) return ENOENT;
  const auto lock = Lock();
  if (queue.waiting.empty()) return ENOENT;
  queue.current = queue.waiting.front();
  queue.waiting.pop_front();
  queue.is_empty = queue.waiting.empty();
  queue.wr_id = queue.current.id;
  queue.status = queue.current.outcome == Outcome::kDone ? IBV_WC_SUCCESS : IBV_WC_GENERAL_ERR;
  return 0;
}

// The device gives it only for a sender that has no address handle.
int ReadSenderGid(efadv_cq* cq, ibv_gid* gid) {
  const Completion& current = static_cast<CompletionQueue*>(cq)->current;
  if (current.sender_handle != kUnknownSender) return -ENOENT;
  std::ranges::copy(current.sender.gid, gid->raw);
  return 0;
}

}  // namespace

void CompletionQueue::Add(const Completion& completion) {
  if (std::cmp_greater_equal(waiting.size(), cqe)) Breach("a completion queue overran");
  waiting.push_back(completion);
  is_empty = false;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ibv_cq_ex* efadv_create_cq(ibv_context* context, ibv_cq_init_attr_ex* shape,
                           efadv_cq_init_attr* /*extras*/, uint32_t /*size*/) {
  auto* queue = new CompletionQueue();
  queue->context = context;
  queue->cqe = static_cast<int>(shape->cqe);
  queue->start_poll = [](ibv_cq_ex* cq, ibv_poll_cq_attr*) { return Advance(cq); };
  queue->next_poll = Advance;
  queue->end_poll = [](ibv_cq_ex*) {};
  queue->read_opcode = [](ibv_cq_ex* cq) { return Current(cq).opcode; };
  queue->read_vendor_err = [](ibv_cq_ex* cq) { return static_cast<uint32_t>(Current(cq).outcome); };
  queue->read_byte_len = [](ibv_cq_ex* cq) { return Current(cq).size_bytes; };
  queue->read_qp_num = [](ibv_cq_ex* cq) { return Current(cq).queue_pair; };
  queue->read_src_qp = [](ibv_cq_ex* cq) { return Current(cq).sender.queue_pair; };
  queue->read_slid = [](ibv_cq_ex* cq) -> uint32_t { return Current(cq).sender_handle; };
  queue->read_wc_flags = [](ibv_cq_ex*) { return 0U; };
  queue->wc_read_sgid = ReadSenderGid;
  return queue;
}

efadv_cq* efadv_cq_from_ibv_cq_ex(ibv_cq_ex* cq) { return static_cast<CompletionQueue*>(cq); }

// With no rings to drive by itself, libfabric 2 goes through libibverbs.
int efadv_query_cq(ibv_cq* /*cq*/, void* /*rings*/, uint32_t /*size*/) { return EOPNOTSUPP; }

int ibv_destroy_cq(ibv_cq* cq) {
  const auto lock = Lock();
  if (QueueOf(cq).queue_pairs != 0) return Breach("a completion queue in use was destroyed", EBUSY);
  delete &QueueOf(cq);
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles::efa
