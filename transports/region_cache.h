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

// A range of memory as a NIC knows it.
struct MemoryRegion {
  uint64_t remote_address = 0;  // What peers call its first byte.
  uint64_t remote_key = 0;
  uint32_t local_key = 0;      // For verbs.
  void* descriptor = nullptr;  // For libfabric.
  std::shared_ptr<void> handle;
};

// For a `call` that refused to register memory.
absl::Status RegistrationError(int error_number, const char* call);

// One port's registrations.
//
// Host memory that clients are lent is registered in *chunks*, each when it is first needed. So
// many threads can work on one segment, and a NIC that cannot hold all of it can hold some. A chunk
// stays registered until its segment goes, or it is evicted to make room. The daemon's own pools,
// and GPU memory, take few of a NIC's pages: they are always let in, and never evicted.
//
// A loop goes through its chunks in turn, so evicting the least recently used would evict each just
// before its next use. Only a chunk that has missed its turn is evicted, and otherwise the newcomer
// is refused. Thread-safe.
class RegionCache : public std::enable_shared_from_this<RegionCache> {
 public:
  struct Spec {
    std::string port;
    RegionLimits limits;
    std::shared_ptr<PinLedger> ledger;

    // Registers a range. `method` is for one on a GPU. Blocks, and runs on several threads at once.
    std::function<absl::StatusOr<MemoryRegion>(const Slice&, std::optional<GpuDirect> method)> make;

    // Is given the mapping of a segment that has gone, for a provider that may still be using it.
    std::function<void(std::shared_ptr<const void>)> on_orphaned;

    std::function<absl::Time()> now = MonotonicNow;
  };

  // Where a read may put its bytes.
  struct LocalKey {
    uint32_t key = 0;
    void* descriptor = nullptr;
    uint64_t size_bytes = 0;  // From the offset that was asked about to the end of its region.
  };

  explicit RegionCache(Spec spec);

  // These are Port's methods of the same names.
  absl::StatusOr<Hold> Register(const Slice& slice, std::optional<GpuDirect> method = {});
  Hold FindRegistered(const Slice& slice);
  absl::StatusOr<Grant> Expose(const Slice& slice);
  std::map<std::string, std::string> Usage() const;
  std::optional<Finding> FindShortage() const;

  // Nothing if that byte is not registered. Never blocks.
  std::optional<LocalKey> FindLocalKey(const Segment& segment, uint64_t offset_bytes) const;

 private:
  struct Region;
  struct Chunk;
  struct Table;
  struct Held;
  struct Totals;
  struct Request;
  struct Evicted;

  // Whether a request may evict for its own sake. One that is ahead of need may not.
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

  // What the NIC's last refusal showed of its room, and until when that is believed.
  uint64_t learnt_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time learnt_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);

  // Why a chunk that was needed last went without, and when.
  absl::Status shortage_ ABSL_GUARDED_BY(mutex_);
  absl::Time shortage_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace rdmad
