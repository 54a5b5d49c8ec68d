#pragma once

#include <memory>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/node_context.h"
#include "daemon/transfer/rail.h"

namespace rdmad {

// One NIC port. Opens it, proves it through a loopback connection, and gives the fabric its
// verdict. A port that fails the proof is tried again later. One that fails afterwards fails this
// actor, and its supervisor starts a fresh one.
class Device final : public Actor {
 public:
  Device(const NodeContext& context, const ActorRef<Device>& self,
         std::shared_ptr<Transport> transport, std::string port_name);

 private:
  struct Loopback;

  void Prove();
  void Publish(const absl::Status& verdict, const Loopback* loopback);
  void OnError(const absl::Status& error) override;
  void OnPortFailed(const absl::Status& cause);

  const NodeContext& context_;
  const std::shared_ptr<Transport> transport_;
  const std::string port_name_;
  std::shared_ptr<Loopback> loopback_;
  bool proved_ = false;
  Timer timer_;  // For the proof under way, or for the next.
};

}  // namespace rdmad
