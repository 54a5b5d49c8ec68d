#pragma once

#include <memory>

#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/trial.h"

namespace rdmad::fabric {

// One NIC port. Opens it, proves it through a loopback connection, and gives the fabric its
// verdict. A port that fails the proof is tried again later. One that fails afterwards fails this
// actor, and its supervisor starts a fresh one. What is registered with the port is the transport's
// to keep meanwhile.
class Device final : public Actor {
 public:
  Device(const Dependencies& deps, const ActorRef<Device>& self,
         std::shared_ptr<Transport> transport, PortInfo discovered);

 private:
  void Open();
  void TestLoopback();
  void OnTested(const absl::Status& result);
  void OnError(const absl::Status& error) override;
  void OnPortFailed(const absl::Status& cause);
  absl::Duration PauseAfter(Problem problem) const;
  void Publish(const absl::Status& verdict);

  const Dependencies& deps_;
  const std::shared_ptr<Transport> transport_;
  const PortInfo discovered_;
  const absl::Time started_ = Now();
  LocalPort state_;
  Welcome holder_;  // The other end of the loopback connection.
  std::unique_ptr<Trial> trial_;
  Timer timer_;  // For the opening under way, or for the next.
};

}  // namespace rdmad::fabric
