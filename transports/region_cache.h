#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "common/mutex.h"
#include "transports/pin_ledger.h"
#include "transports/region_limits.h"
#include "transports/transport.h"

namespace rdmad {

// A range of memory that is registered with a NIC.
struct MemoryRegion {
  uint64_t remote_address = 0;  // The address by which peers name the first byte.
  uint64_t remote_key = 0;
  uint32_t local_key = 0;      // For verbs.
  void* descriptor = nullptr;  // For libfabric.
  std::shared_ptr<void> handle;
};

// Converts the errno of a `call` that failed to register memory. Lack of room is
// RESOURCE_EXHAUSTED.
absl::Status RegistrationError(int error_number, const char* call);

// One port's memory registrations. Thread-safe.
//
// Host segments that are lent to clients are registered in chunks, each when it is first needed. So
// many threads can register one segment, and a NIC that cannot hold a whole segment can hold part
// of it. A chunk stays registered until its segment is destroyed, or it is evicted to make room.
// The daemon's own pools and GPU memory take few of a NIC's page entries, so they are always
// admitted and never evicted.
//
// A training loop uses its chunks cyclically, so LRU would evict each chunk just before its next
// use. Instead only an overdue chunk is evicted: one that has been idle for much longer than its
// usual gap between uses. If no chunk is overdue, the new chunk is refused.
class RegionCache : public std::enable_shared_from_this<RegionCache> {
 public:
  struct Spec {
    std::string port;
    RegionLimits limits;
    std::shared_ptr<PinLedger> ledger;

    // Registers a range. `method` is set for a range on a GPU. Blocks, and may run on several
    // threads at once.
    std::function<absl::StatusOr<MemoryRegion>(const Slice&, std::optional<GpuDirect> method)> make;

    // Receives the mapping of a destroyed segment, to keep for a provider that may still be using
    // it.
    std::function<void(std::shared_ptr<const void>)> on_orphaned;

    std::function<absl::Time()> now = MonotonicNow;
  };

  // The local key for the target of a read.
  struct LocalKey {
    uint32_t key = 0;
    void* descriptor = nullptr;
    uint64_t size_bytes = 0;  // From the requested offset to the end of its region.
  };

  explicit RegionCache(Spec spec);

  // These implement the Port methods of the same names.
  absl::StatusOr<Hold> Register(const Slice& slice, std::optional<GpuDirect> method = {});
  Hold FindRegistered(const Slice& slice);
  absl::StatusOr<Grant> Expose(const Slice& slice);
  std::map<std::string, std::string> Usage() const;
  std::optional<Finding> FindShortage() const;

  // Returns nullopt if the byte at `offset_bytes` is not registered. Never blocks.
  std::optional<LocalKey> FindLocalKey(const Segment& segment, uint64_t offset_bytes) const;

 private:
  struct Region;
  struct Chunk;
  struct Table;
  struct Held;
  struct Totals;
  struct Request;
  struct Evicted;

  // Only a kNow request may evict to make room for itself. kLater registers ahead of need.
  enum class Need : uint8_t { kNow, kLater };

  absl::StatusOr<std::shared_ptr<Held>> Obtain(const Slice& slice, std::optional<GpuDirect> method,
                                               Need need);
  std::shared_ptr<Table> TableOf(const SegmentRef& segment, std::optional<GpuDirect> method);
  absl::StatusOr<std::shared_ptr<const Region>> ObtainChunk(Table& table, size_t index,
                                                            const Slice& range, Need need);
  absl::StatusOr<std::shared_ptr<const Region>> Make(const Request& request);
  absl::StatusOr<std::shared_ptr<void>> Admit(const Request& request);
  Evicted EvictOne(bool only_overdue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t MostPages() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status DescribeShortage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Explain(const absl::Status& error, const Slice& range) const;
  void ListAhead(const Table& table, const SegmentRef& successor, Segment::Jobs& jobs);

  const Spec spec_;
  const std::shared_ptr<Totals> totals_;

  mutable Mutex mutex_;  // Also guards the tables' chunks.
  CondVar made_;
  std::vector<std::weak_ptr<Table>> evictable_ ABSL_GUARDED_BY(mutex_);
  uint64_t evictions_ ABSL_GUARDED_BY(mutex_) = 0;

  // The page limit inferred from the NIC's last refusal, and when that estimate expires.
  uint64_t learnt_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time learnt_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);

  // The most recent failure to register a chunk that was needed, and its time.
  absl::Status shortage_ ABSL_GUARDED_BY(mutex_);
  absl::Time shortage_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace rdmad
