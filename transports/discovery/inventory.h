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

// One port of an RDMA device, as far as can be told without creating anything on it.
struct RdmaPort {
  std::string device;
  int number = 1;
  const NicFamily* family = nullptr;
  bool has_rc_queue_pairs = true;
  absl::Status obstacle;  // Why no transport may open it.
  PortInfo info;
};

// Sets sysfs, /dev/infiniband and libibverbs' list side by side, and explains each difference.
// libibverbs leaves out whatever it cannot drive, mostly without a word. Thread-safe.
class Inventory {
 public:
  // May fork: see ChildTrial.
  explicit Inventory(DeviceFilter filter);

  const DeviceFilter& filter() const { return filter_; }
  const absl::StatusOr<std::shared_ptr<const verbs::Library>>& library() const { return library_; }

  // Each looks afresh, and blocks.
  std::vector<RdmaPort> List();
  absl::StatusOr<RdmaPort> Find(const std::string& port_name);

  // For a port that verbs does not drive. It opens the device for a moment.
  absl::StatusOr<RegionLimits> FindRegionLimits(const RdmaPort& port) const;

  // How many ports may come to pin each segment. At least one.
  size_t CountOpenable();

 private:
  struct Sighting;

  std::vector<Sighting> Sight();
  absl::Status ExplainAbsence(const SysfsDevice& device);
  RdmaPort Describe(const Sighting& sighting, const SysfsPort& port);

  const DeviceFilter filter_;
  const absl::StatusOr<std::shared_ptr<const verbs::Library>> library_ = verbs::Library::Load();
  std::optional<ChildTrial> listing_;  // Only its standard error tells of an ABI mismatch.
};

}  // namespace rdmad
