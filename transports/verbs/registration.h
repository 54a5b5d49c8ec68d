#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "transports/pin_ledger.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// A segment's registration with one device: one memory region, or several end to end if the
// segment is larger than the device allows.
class Registration {
 public:
  struct LocalKey {
    uint32_t key;
    uint64_t size_bytes;  // From the offset that was asked about to the end of its region.
  };

  // `method` is for a segment on a GPU.
  static absl::StatusOr<std::shared_ptr<Registration>> Make(std::shared_ptr<const Device> device,
                                                            PinLedger::Account& account,
                                                            const Segment& segment,
                                                            std::optional<GpuDirect> method);

  LocalKey LocalKeyAt(uint64_t offset_bytes) const;
  RemoteSlice Advertise(const Slice& slice) const;

 private:
  std::shared_ptr<const Device> device_;
  std::shared_ptr<void> booking_;
  uint64_t region_bytes_ = 0;
  std::vector<Handle<ibv_mr>> regions_;
};

}  // namespace rdmad::verbs
