#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "daemon/metrics/status_report.h"
#include "transports/segment.h"

namespace rdmad::memory {

// The accounting for one kind of memory: the host's, or one GPU's. Segments that come back are kept
// as *spares*, with their pages and registrations. The caller must discard any `Segments` that a
// method returns.
class Arena {
 public:
  using Segments = std::vector<SegmentRef>;

  explicit Arena(uint64_t budget_bytes, size_t max_spares = SIZE_MAX);

  uint64_t budget_bytes() const { return budget_bytes_; }
  uint64_t lent_bytes() const { return lent_bytes_; }
  uint64_t spare_bytes() const { return spare_bytes_; }
  uint64_t room_bytes() const { return budget_bytes_ - lent_bytes_; }

  // Returns a spare, which then counts as lent, or null if none fits.
  SegmentRef TakeSpare(uint64_t size_bytes, uint64_t affinity);
  SegmentRef TakeSpare(uint64_t least_bytes, uint64_t most_bytes, uint64_t affinity);

  // Counts a segment that is about to be made as lent, and returns the spares that it displaces.
  // `size_bytes` must be at most room_bytes().
  [[nodiscard]] Segments Reserve(uint64_t size_bytes);

  // For a lent segment that will not be kept, or was never made.
  void Release(uint64_t size_bytes);
  void TakeBack(SegmentRef segment, uint64_t affinity, absl::Time now);

  // Whether a new spare of that size would displace nothing.
  bool HasRoomForSpare(uint64_t size_bytes) const;
  void AddSpare(SegmentRef segment, uint64_t affinity, absl::Time now);

  // When DropSurplus will next have something to drop, if nothing changes until then.
  std::optional<absl::Time> surplus_due() const;
  [[nodiscard]] Segments DropSurplus(absl::Time now);
  [[nodiscard]] Segments DropSpares();
  [[nodiscard]] Segments DropSpare(uint64_t id);

  bool HasSpare(uint64_t id) const;
  bool HasOwnSpare(uint64_t size_bytes, uint64_t affinity) const;
  void Report(metrics::StatusReport::Memory& report) const;

 private:
  struct Spare {
    SegmentRef segment;
    absl::Time since;
    uint64_t affinity = 0;
  };

  SegmentRef Remove(std::list<Spare>::iterator spare);

  const uint64_t budget_bytes_;
  const size_t max_spares_;
  uint64_t lent_bytes_ = 0;
  uint64_t lent_count_ = 0;
  std::list<Spare> spares_;  // Oldest first.
  uint64_t spare_bytes_ = 0;
};

}  // namespace rdmad::memory
