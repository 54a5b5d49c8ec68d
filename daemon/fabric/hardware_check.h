#pragma once

#include <string>

#include "daemon/actor/actor.h"
#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/rail.h"

namespace rdmad::fabric {

// Whether that transport's ports are RDMA devices, which the node may lack or gain later.
bool DrivesNics(const std::string& transport);

// Whether some RDMA port is open. That includes an EFA port which only a peer can test.
bool HasRdma(const LocalPorts& ports);

// Knows whether the node has the hardware that --require names, and logs each change (LOUD).
// While a required GPU is missing, it keeps looking for one.
class HardwareCheck final : public Activity {
 public:
  explicit HardwareCheck(const Dependencies& deps);

  // Call it whenever a port changes, once every port has been tested for the first time.
  void OnPortsChanged(const LocalPorts& ports);

  // The cause and the fix. Empty if the node has all that it requires.
  std::string ExplainLack() const;

 private:
  void LookForGpu();

  const Dependencies& deps_;
  std::string gpu_lack_;
  std::string rdma_lack_;
  Timer next_look_;
};

}  // namespace rdmad::fabric
