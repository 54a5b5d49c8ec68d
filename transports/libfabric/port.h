#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "transports/libfabric/endpoint.h"
#include "transports/pin_ledger.h"
#include "transports/region_limits.h"

namespace rdmad::libfabric {

struct PortSpec {
  PortInfo info;
  absl::Duration stall_timeout;
  RegionLimits limits = RegionLimits::Of(UINT64_MAX, UINT32_MAX, /*caps_pages=*/false);

  // Returns the device's own count of bytes read, if it has such a counter. May be null.
  std::function<std::optional<uint64_t>()> count_native_bytes;

  Transport::PortFailed on_failure;  // May be null.
};

// Opens two endpoints, whatever the number of peers: one serves all readers, and one does all
// reads.
absl::StatusOr<std::shared_ptr<Port>> OpenPort(const std::shared_ptr<const Domain>& domain,
                                               PortSpec spec, std::shared_ptr<PinLedger> ledger);

// The error for an EFA device without RDMA read. Such a device is not used, because a holder's
// provider can crash when asked to emulate a read with an expired key (ALONE).
absl::Status EmulationRefused();

}  // namespace rdmad::libfabric
