#pragma once

#include <cstdint>
#include <memory>

#include "transports/verbs/device.h"

namespace rdmad::verbs {

// One end of a plain RC connection, with a completion queue of its own. It is connected at most
// once, because some devices cannot reuse a queue pair.
class QueuePair {
 public:
  // `depth` is how many reads may be posted at once; the device may allow fewer. With `id`,
  // rdma_cm takes the queue pair through its states. Without, it is still in RESET.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Create(std::shared_ptr<const Device> device,
                                                           int depth,
                                                           std::unique_ptr<CmId> id = nullptr);
  ~QueuePair() { Destroy(); }

  // Destroys the queue pair, after which the device writes nothing more for it. If this returns
  // false, it still might.
  bool Destroy();

  const Device& device() const { return *device_; }
  int depth() const { return depth_; }
  ibv_qp* qp() const { return qp_; }
  ibv_cq* cq() const { return cq_.get(); }
  ibv_comp_channel* events() const { return events_.get(); }
  const CmId& id() const { return *id_; }

 private:
  QueuePair(std::shared_ptr<const Device> device, int depth, std::unique_ptr<CmId> id);

  const std::shared_ptr<const Device> device_;
  const int depth_;
  std::unique_ptr<CmId> id_;
  Handle<ibv_comp_channel> events_;
  Handle<ibv_cq> cq_;
  ibv_qp* qp_ = nullptr;
};

}  // namespace rdmad::verbs
