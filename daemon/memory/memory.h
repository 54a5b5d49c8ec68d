#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/descriptor_message.h"
#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/memory/dependencies.h"
#include "daemon/memory/gpu_allocation.h"
#include "daemon/memory/quotas.h"
#include "daemon/metrics/status_report.h"
#include "transports/finding.h"
#include "transports/segment.h"

namespace rdmad::memory {

struct Allocation {
  uint64_t size_bytes = 0;
  std::string purpose;  // For people: "rank 0 of version 7 of model 'policy'".
  absl::Time deadline;
  std::optional<SessionId> writer;  // The one client that may map it for writing.

  // Equal for requests that the same process will map. It gets its old segment back if it can,
  // because filling page tables for another takes several times as long as the copy itself.
  uint64_t affinity = 0;

  std::string gpu;  // The UUID of the GPU that it should be on. Empty for host memory.
  ModelKey model;   // Whose quotas it counts against, if it is in host memory.
};

struct Lent {
  SegmentRef segment;
  std::string host_staging;  // Why it is not on the GPU that was asked for.
};

// What host memory an owner of segments could give up, and what stops it from giving up more.
struct EvictionCandidates {
  struct Evictable {
    ModelKey model;
    uint64_t size_bytes = 0;
    std::function<void()> evict;  // Posts to the owner.
    bool is_over = false;         // Its loop is, so it goes before any owner's others.
  };
  std::vector<Evictable> evictable;  // Least valuable first.
  std::vector<std::string> blockers;
};

// Owns the segments and the budgets. A segment comes back when its last SegmentRef is gone, and is
// then kept for reuse, warm and still registered.
class Memory final : public Actor {
 public:
  // Asks one owner. Earlier owners lose their memory first.
  using EvictableLister = std::function<void(Reply<EvictionCandidates>)>;

  Memory(const Dependencies& deps, std::vector<EvictableLister> listers);

  // What a GPU has no room for goes to host memory. When that is short: evicts, if that would be
  // enough, or else waits until the deadline and names what is in the way.
  void Allocate(Allocation allocation, Reply<Lent> reply);

  void RevokeWriter(uint64_t segment);

  // Answers with a v1::MapResponse and the descriptor.
  void Map(SessionId session, const v1::MapRequest& request, Reply<DescriptorMessage> reply);

  // Gives all free segments back to the system.
  void Trim(Reply<v1::TrimResponse> reply);

  void Report(Reply<metrics::StatusReport> reply);

 private:
  struct Loan {
    SegmentRef segment;
    Allocation allocation;
  };
  struct Waiter {
    Allocation allocation;
    Reply<Lent> reply;
    std::string host_staging;
  };
  struct GpuRequest {
    Waiter waiter;  // Until its patience ends.
    Timer patience;
    std::unique_ptr<GpuAllocation> job;
  };

  void OnGpuAnswer(uint64_t id, const absl::StatusOr<SegmentRef>& segment);
  void FallBackToHost(Waiter waiter, const Finding& why);
  void Enqueue(Waiter waiter);
  void Serve();
  std::optional<absl::StatusOr<SegmentRef>> TryToObtain(const Allocation& allocation);
  SegmentRef Lend(SegmentRef segment, Allocation allocation);
  void TakeBack(uint64_t id);
  void Discard(Arena::Segments segments, Reply<std::vector<bool>> done = {});
  void DiscardSurplus();
  void ListEvictable();
  void OnEvictableListed(const std::vector<EvictionCandidates>& owners);
  std::vector<Quotas::Limit> LimitsOf(const Allocation& allocation) const;
  absl::Status Shortage(const Allocation& allocation) const;

  const Dependencies deps_;

  const std::vector<EvictableLister> listers_;
  uint64_t segments_created_ = 0;
  std::map<uint64_t, Loan> loans_;  // By segment.
  Arenas arenas_;
  Arena& host_;
  Quotas quotas_;
  std::map<uint64_t, GpuRequest> gpu_requests_;
  Problem last_fallback_ = Problem::kUnexpected;  // So that it is not logged at every step.
  Timer surplus_timer_;
  size_t host_discards_ = 0;  // Those under way.

  std::list<Waiter> waiters_;
  std::vector<std::string> blockers_;
  bool listing_evictable_ = false;
  Timer wait_timer_;
};

}  // namespace rdmad::memory
