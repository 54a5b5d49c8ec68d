#pragma once

#include <cstdint>
#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// The most reads in flight on one queue pair. See kMaxRequestBytes in read_queue.cc for why this
// many are enough.
inline constexpr int kQueueDepth = 128;

// One end of a plain RC connection. It is connected at most once, because some devices cannot reuse
// a queue pair. It takes no descriptor.
class QueuePair {
 public:
  // A reader's queue pair owns its completion queue, which therefore cannot overrun. A holder's
  // queue pair posts nothing, and shares the port's completion queue.
  enum class Role : uint8_t { kReader, kHolder };

  // The context of a reader's completion queue.
  using Reader = std::weak_ptr<Poller::Source>;

  // With `id`, rdma_cm takes the queue pair through its states. Without, it is left in RESET.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Create(std::shared_ptr<const Device> device,
                                                           Role role,
                                                           std::unique_ptr<CmId> id = nullptr);
  ~QueuePair() { Destroy(); }

  // Sets the source that the completion watcher steps. Call it before the queue is first armed.
  void SetReader(Reader reader) { *reader_ = std::move(reader); }

  // Destroys the queue pair. Returns true if the device can no longer write for it.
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
