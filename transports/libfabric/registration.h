#pragma once

#include <memory>
#include <optional>

#include "transports/libfabric/endpoint.h"
#include "transports/pin_ledger.h"

namespace rdmad::libfabric {

// A segment's registration with one domain, in whichever mode the provider asked for.
class Registration {
 public:
  // Peers will read through `serving`. `method` is for a segment on a GPU. `mapping` is kept for as
  // long as the registration.
  static absl::StatusOr<std::shared_ptr<Registration>> Make(std::shared_ptr<Endpoint> serving,
                                                            PinLedger::Account& account,
                                                            const Segment& segment,
                                                            std::optional<GpuDirect> method,
                                                            std::shared_ptr<void> mapping);

  // For a read into the segment, on any endpoint.
  void* descriptor() const;

  RemoteSlice Advertise(const Slice& slice) const;

 private:
  std::shared_ptr<Endpoint> serving_;
  std::shared_ptr<void> mapping_;
  std::shared_ptr<void> booking_;
  Handle<fid_mr> region_;
};

}  // namespace rdmad::libfabric
