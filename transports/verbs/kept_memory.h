#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "common/mutex.h"
#include "transports/region_cache.h"
#include "transports/verbs/domain.h"

namespace rdmad::verbs {

// A port's memory registrations. They are worth keeping, because redoing them pins every page
// again.
struct PortMemory {
  std::shared_ptr<const Domain> domain;
  std::shared_ptr<RegionCache> regions;
};

// Keeps the registrations of ports that lost their link or address, until they are reopened. A port
// that closed for any other reason starts afresh, since its domain may be at fault. Thread-safe.
class KeptMemory {
 public:
  void Keep(const std::string& port_name, PortMemory memory) {
    const MutexLock lock(mutex_);
    by_port_[port_name] = std::move(memory);
  }

  // Both members are null if nothing was kept.
  PortMemory Take(const std::string& port_name) {
    const MutexLock lock(mutex_);
    return std::exchange(by_port_[port_name], {});
  }

 private:
  Mutex mutex_;
  std::map<std::string, PortMemory> by_port_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::verbs
