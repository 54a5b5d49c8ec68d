#include "transports/verbs/queue_pair.h"

#include <algorithm>
#include <cerrno>
#include <tuple>
#include <utility>

#include "common/status.h"
#include "transports/pin_ledger.h"

namespace rdmad::verbs {

QueuePair::QueuePair(std::shared_ptr<const Device> device, Role role, std::unique_ptr<CmId> id)
    : device_(std::move(device)),
      depth_(role == Role::kHolder
                 ? 1
                 : std::clamp(std::min(device_->limits.max_qp_wr, device_->limits.max_cqe), 1,
                              kQueueDepth)),
      id_(std::move(id)) {}

absl::StatusOr<std::unique_ptr<QueuePair>> QueuePair::Create(std::shared_ptr<const Device> device,
                                                             Role role, std::unique_ptr<CmId> id) {
  std::unique_ptr<QueuePair> pair(new QueuePair(std::move(device), role, std::move(id)));
  const Library& verbs = *pair->device_->library;
  ibv_pd* domain = pair->device_->domain->pd.get();

  ibv_cq* cq = pair->device_->holders_cq.get();
  if (role == Role::kReader) {
    pair->reader_ = std::make_unique<Reader>();
    cq = pair->cq_ = verbs.create_cq(domain->context, pair->depth_, pair->reader_.get(),
                                     pair->device_->completions.get(), /*comp_vector=*/0);
    if (cq == nullptr) return ExplainQueueFailure(errno, "ibv_create_cq");
  }

  // Nothing is ever received, but eRDMA refuses a queue pair with no receive slot.
  ibv_qp_init_attr shape = {.send_cq = cq,
                            .recv_cq = cq,
                            .cap = {.max_send_wr = static_cast<uint32_t>(pair->depth_),
                                    .max_recv_wr = 1,
                                    .max_send_sge = 1,
                                    .max_recv_sge = 1},
                            .qp_type = IBV_QPT_RC,
                            // Each request sets IBV_SEND_SIGNALED instead. With 1 here, mlx5 would
                            // put a small read's bytes in the completion for the CPU to copy, which
                            // crashes if the target is on a GPU.
                            .sq_sig_all = 0};
  if (pair->id_ == nullptr) {
    pair->qp_ = verbs.create_qp(domain, &shape);
    if (pair->qp_ == nullptr) return ExplainQueueFailure(errno, "ibv_create_qp for RC");
  } else {
    if (pair->id_->library()->create_qp(pair->id_->get(), domain, &shape) != 0) {
      return ExplainQueueFailure(errno, "rdma_create_qp");
    }
    pair->qp_ = pair->id_->get()->qp;
  }
  return pair;
}

// Calls ibv_destroy_qp directly, because rdma_destroy_qp would hide a failure.
bool QueuePair::Destroy() {
  const int rc = qp_ == nullptr ? 0 : device_->library->destroy_qp(std::exchange(qp_, nullptr));
  if (id_ != nullptr) id_->get()->qp = nullptr;
  id_.reset();
  // A completion queue that survives may still raise an event that points to `reader_`, so leak it.
  if (cq_ != nullptr && device_->library->destroy_cq(std::exchange(cq_, nullptr)) != 0) {
    std::ignore = reader_.release();
  }
  return rc == 0 || rc == EIO;  // EIO: the device is gone, and the kernel has destroyed it already.
}

}  // namespace rdmad::verbs
