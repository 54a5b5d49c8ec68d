#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "transports/verbs/device.h"

namespace rdmad::verbs {

// One end of a plain RC connection, with a completion queue of its own. It is connected at most
// once, because some devices cannot reuse a queue pair.
class QueuePair {
 public:
  // `depth` is how many reads may be posted at once; the device may allow fewer.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Create(std::shared_ptr<const Device> device,
                                                           int depth);

  // Opaque bytes for the other end's Connect.
  std::string address() const;

  // Brings the queue pair to RTS with the smaller of the two MTUs. That alone proves no path.
  // Blocks while the kernel resolves the peer's address.
  absl::Status Connect(const std::string& peer_address);

  // Destroys the queue pair, after which the device writes nothing more for it. If this returns
  // false, it still might.
  bool Destroy();

  const Device& device() const { return *device_; }
  int depth() const { return depth_; }
  int mtu_bytes() const { return MtuBytes(mtu_); }
  ibv_qp* qp() const { return qp_.get(); }
  ibv_cq* cq() const { return cq_.get(); }
  ibv_comp_channel* events() const { return events_.get(); }

 private:
  struct Address;

  QueuePair(std::shared_ptr<const Device> device, int depth);
  absl::Status Modify(ibv_qp_attr attributes, int mask, const char* state);
  ibv_ah_attr PathTo(const Address& peer) const;

  const std::shared_ptr<const Device> device_;
  const int depth_;
  const uint32_t first_psn_;
  ibv_mtu mtu_;
  Handle<ibv_comp_channel> events_;
  Handle<ibv_cq> cq_;
  Handle<ibv_qp> qp_;
};

}  // namespace rdmad::verbs
