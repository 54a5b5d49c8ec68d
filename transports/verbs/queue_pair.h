#pragma once

#include <cstdint>
#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

inline constexpr int kQueueDepth = 128;

// One end of a plain RC connection. It is connected at most once, because some devices cannot reuse
// a queue pair. It takes no descriptor.
class QueuePair {
 public:
  // A reader's has a completion queue of its own, which therefore cannot overrun, and which goes
  // with it. A holder's posts nothing, and shares the port's.
  enum class Role : uint8_t { kReader, kHolder };

  // What a reader's completion queue has as its context.
  using Reader = std::weak_ptr<Poller::Source>;

  // With `id`, rdma_cm takes the queue pair through its states. Without, it is still in RESET.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Create(std::shared_ptr<const Device> device,
                                                           Role role,
                                                           std::unique_ptr<CmId> id = nullptr);
  ~QueuePair() { Destroy(); }

  // Says whom the completion watcher is to wake. Call it before the queue is first armed.
  void SetReader(Reader reader) { *reader_ = std::move(reader); }

  // Destroys the queue pair, after which the device writes nothing more for it. If this returns
  // false, it still might.
  bool Destroy();

  const Device& device() const { return *device_; }
  int depth() const { return depth_; }  // How many reads may be posted: at most kQueueDepth.
  ibv_qp* qp() const { return qp_; }
  ibv_cq* cq() const { return cq_; }
  CmId& id() const { return *id_; }

 private:
  QueuePair(std::shared_ptr<const Device> device, Role role, std::unique_ptr<CmId> id);

  const std::shared_ptr<const Device> device_;
  const int depth_;
  std::unique_ptr<CmId> id_;
  std::unique_ptr<Reader> reader_;
  ibv_cq* cq_ = nullptr;
  ibv_qp* qp_ = nullptr;
};

}  // namespace rdmad::verbs
