#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transports/child_trial.h"
#include "transports/discovery/device_filter.h"
#include "transports/discovery/family.h"
#include "transports/discovery/verbs_library.h"
#include "transports/region_limits.h"
#include "transports/transport.h"

namespace rdmad {

// What is known about one port of an RDMA device without creating anything on it.
struct RdmaPort {
  std::string device;
  int number = 1;
  const NicFamily* family = nullptr;
  bool has_rc_queue_pairs = true;
  absl::Status obstacle;  // If not OK, why no transport may open the port.
  PortInfo info;
};

// Compares sysfs, /dev/infiniband and libibverbs' device list, and explains each difference.
// libibverbs omits the devices that it cannot drive, usually silently. Thread-safe.
class Inventory {
 public:
  // May fork: see ChildTrial.
  explicit Inventory(DeviceFilter filter);

  const DeviceFilter& filter() const { return filter_; }
  const absl::StatusOr<std::shared_ptr<const verbs::Library>>& library() const { return library_; }

  // List and Find scan the devices again at each call, and block.
  std::vector<RdmaPort> List();
  absl::StatusOr<RdmaPort> Find(const std::string& port_name);

  // For a port that the verbs transport does not drive. Opens the device briefly.
  absl::StatusOr<RegionLimits> FindRegionLimits(const RdmaPort& port) const;

  // Returns how many ports may end up pinning each segment, and at least one.
  size_t CountOpenable();

 private:
  struct Sighting;

  std::vector<Sighting> Sight();
  absl::Status ExplainAbsence(const SysfsDevice& device);
  RdmaPort Describe(const Sighting& sighting, const SysfsPort& port);

  const DeviceFilter filter_;
  const absl::StatusOr<std::shared_ptr<const verbs::Library>> library_ = verbs::Library::Load();

  // Lists the devices in a child, because libibverbs reports an ABI mismatch only on standard
  // error.
  std::optional<ChildTrial> listing_;
};

}  // namespace rdmad
