#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "common/mutex.h"
#include "common/unique_fd.h"
#include "kernels/gpu/gpu.h"

namespace rdmad {

class Segment;

// Anything that may still read or write a segment holds a SegmentRef. The segment is not reused
// until the last reference is gone (PINNED).
using SegmentRef = std::shared_ptr<Segment>;

// The granularity of GPU allocations.
inline constexpr uint64_t kGpuPageBytes = 2 * kMiB;

// Memory that clients can map and NICs can reach. On the host it is a memfd, sealed against
// resizing so that no client can make the daemon fault. Thread-safe.
class Segment {
 public:
  // The ID of segments that are never lent to a client, such as pools and probes.
  static constexpr uint64_t kUnlisted = 0;

  // Pages are allocated when first touched.
  static absl::StatusOr<SegmentRef> Create(uint64_t id, uint64_t size_bytes);

  // Blocks. Destroying the result blocks too.
  static absl::StatusOr<SegmentRef> CreateOnGpu(uint64_t id, uint64_t size_bytes,
                                                std::shared_ptr<Gpu> gpu);

  Segment(uint64_t id, UniqueFd fd, Mapping mapping);
  Segment(uint64_t id, uint64_t size_bytes, std::shared_ptr<Gpu> gpu,
          std::shared_ptr<GpuMemory> memory);

  uint64_t id() const { return id_; }
  int fd() const { return fd_.get(); }  // Valid only for host memory.
  std::byte* data() const { return data_; }
  uint64_t size_bytes() const { return size_bytes_; }

  // Null for host memory. If not null, data() is a device address, which the CPU cannot access.
  const std::shared_ptr<Gpu>& gpu() const { return gpu_; }
  std::string gpu_uuid() const { return gpu_ == nullptr ? "" : gpu_->info().uuid; }
  GpuMemory& gpu_memory() const { return *gpu_memory_; }

  // Keeps the addresses mapped after the segment is destroyed. Their contents may change.
  std::shared_ptr<const void> KeepMapped() const;

  // Returns the NUMA node of the middle page, or -1 if it is unknown. May allocate that page.
  int FindNumaNode() const;

  // Returns a descriptor for a client. For host memory, a read-only one cannot be mapped writable.
  absl::StatusOr<UniqueFd> Share(Access access) const;

  // Hints the NUMA node for pages that are not allocated yet.
  void PreferNumaNode(int node);

  // Hints that Populate should use huge pages.
  void PreferHugePages() { prefers_huge_pages_ = true; }
  bool prefers_huge_pages() const { return prefers_huge_pages_; }

  // Allocates the host pages from `from_bytes` on. Slow. Pages are charged to the cgroup of the
  // process that allocates them.
  absl::Status Populate(uint64_t from_bytes = 0);
  bool populated(uint64_t from_bytes = 0) const { return from_bytes >= populated_from_bytes_; }

  // Returns host pages to the kernel, even if idle clients still map them. Slow.
  void Discard();
  bool discarded() const { return discarded_; }

  // Returns the registration that `nic` made, calling `make` the first time. Registrations last
  // as long as the segment, so a reused segment is never registered again. May block.
  template <typename T>
  absl::StatusOr<std::shared_ptr<T>> Register(
      const std::shared_ptr<const void>& nic,
      absl::FunctionRef<absl::StatusOr<std::shared_ptr<T>>()> make) {
    const absl::StatusOr<Registration> made =
        FindOrMake(nic, [&]() -> absl::StatusOr<Registration> { return make(); });
    if (!made.ok()) return made.status();
    return std::static_pointer_cast<T>(*made);
  }

  // Returns jobs that register `successor`, a later segment of the same training loop, with each
  // NIC that this segment is registered with. The jobs block, and may run in parallel.
  using Jobs = std::vector<std::function<void()>>;
  Jobs ListRegistrationsFor(const SegmentRef& successor) const;

  // Adds a callback through which a NIC contributes its jobs to ListRegistrationsFor.
  using Precedent = std::function<void(const SegmentRef& successor, Jobs& jobs)>;
  void AddPrecedent(Precedent precedent);

  // Returns null if `nic` has not registered this segment. Never waits for a registration.
  template <typename T>
  std::shared_ptr<T> FindRegistration(const void* nic) const {
    return std::static_pointer_cast<T>(Find(nic));
  }

 private:
  using Registration = std::shared_ptr<void>;
  struct Entry {
    std::weak_ptr<const void> nic;
    Registration registration;
  };

  void DropOrphans();
  Registration Find(const void* nic) const;
  absl::StatusOr<Registration> FindOrMake(const std::shared_ptr<const void>& nic,
                                          absl::FunctionRef<absl::StatusOr<Registration>()> make);

  const uint64_t id_;
  const UniqueFd fd_;
  const std::shared_ptr<const Mapping> mapping_;
  const std::shared_ptr<Gpu> gpu_;
  const std::shared_ptr<GpuMemory> gpu_memory_;
  std::byte* const data_;
  const uint64_t size_bytes_;
  std::atomic<bool> prefers_huge_pages_ = false;
  std::atomic<bool> discarded_ = false;
  std::atomic<uint64_t> populated_from_bytes_ = size_bytes_;
  Mutex populate_mutex_;  // Guards no data: lets one thread at a time allocate pages.
  Mutex register_mutex_;  // Guards no data: it lets one registration be made at a time.
  mutable Mutex entries_mutex_;
  std::vector<Precedent> precedents_ ABSL_GUARDED_BY(entries_mutex_);
  // Last, so that the NICs deregister before the memory is unmapped.
  std::vector<Entry> entries_ ABSL_GUARDED_BY(entries_mutex_);
};

// A range of a segment.
struct Slice {
  static Slice Of(const SegmentRef& segment) { return {segment, 0, segment->size_bytes()}; }

  SegmentRef segment;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;

  std::byte* data() const { return segment->data() + offset_bytes; }
  std::span<std::byte> bytes() const { return {data(), size_bytes}; }

  // Cannot overflow. Part requires a range that this accepts.
  bool Contains(uint64_t start, uint64_t size) const {
    return start <= size_bytes && size <= size_bytes - start;
  }
  Slice Part(uint64_t start, uint64_t size) const { return {segment, offset_bytes + start, size}; }
};

}  // namespace rdmad
