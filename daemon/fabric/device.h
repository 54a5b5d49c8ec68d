#pragma once

#include <memory>

#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/trial.h"

namespace rdmad::fabric {

// One NIC port. Opens the port, tests it through a loopback connection, and tells Fabric the
// verdict. A port that fails the test is tried again later. If a port fails after passing, this
// actor fails, and its supervisor starts a new one. The transport keeps the port's memory
// registrations meanwhile.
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
  Timer timer_;  // The timeout of the current opening, or the pause before the next.
};

}  // namespace rdmad::fabric
