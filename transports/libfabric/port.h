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

  // The bytes that the device itself has read, if it counts them. May be null.
  std::function<std::optional<uint64_t>()> count_native_bytes;

  Transport::PortFailed on_failure;  // May be null.
};

// Opens two endpoints, whatever the number of peers: one serves all readers, and one does all
// reads.
absl::StatusOr<std::shared_ptr<Port>> OpenPort(const std::shared_ptr<const Domain>& domain,
                                               PortSpec spec, std::shared_ptr<PinLedger> ledger);

// Why an EFA device without RDMA read is left out: a holder's provider can crash if it is asked to
// emulate a read with a key that has lapsed (ALONE).
absl::Status EmulationRefused();

}  // namespace rdmad::libfabric
