#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/descriptor_message.h"
#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/memory/buffer.h"
#include "daemon/memory/dependencies.h"
#include "daemon/memory/gpu_cache.h"
#include "daemon/memory/preparation.h"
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

  // Equal for requests that the same process will map. That process gets its old segment back if
  // possible, because filling page tables for a different one takes several times as long as the
  // copy.
  uint64_t affinity = 0;

  std::string gpu;  // The UUID of the GPU that should have an extent of it, if any.
  ModelKey model;   // Whose quotas its host memory counts against.

  // A larger size that would serve better. It is granted only while memory is plentiful.
  uint64_t better_size_bytes = 0;

  SessionId client = {};  // The client that uses `gpu`.
};

struct Lent {
  SegmentRef home;
  SegmentRef on_gpu;                    // May be null, or smaller than the home.
  std::optional<Finding> host_staging;  // Why `on_gpu` is null or small, if a GPU was asked for.
};

// The host memory that one owner of segments could give up, and what stops it from giving up more.
struct EvictionCandidates {
  struct Evictable {
    ModelKey model;
    uint64_t size_bytes = 0;
    std::function<void()> evict;  // Posts to the owner.
    bool is_over = false;  // Its training loop has ended, so it is evicted before all others.
    std::vector<uint64_t> segments;
    // Only a push may evict it, since a reader that is waiting for memory would lose it.
    bool only_for_pushes = false;
  };
  std::vector<Evictable> evictable;  // Least valuable first.
  std::vector<std::string> blockers;
  std::vector<uint64_t> kept_segments;  // These would stay in use even after all readers finished.
};

// Owns the segments and the budgets. A segment comes back when its last SegmentRef is gone, and is
// then kept for reuse, with its pages and registrations.
//
// Any request that fits is served, so that a request which does not fit cannot hold up the rest
// (ALONE). To keep small requests from starving a large one, a request that would fit but for those
// that overtook it gets a *turn*: for a limited time, later requests may not take the room that it
// needs.
class Memory final : public Actor {
 public:
  // Asks one owner of segments what it could evict. Earlier listers lose their memory first.
  using EvictableLister = std::function<void(Reply<EvictionCandidates>)>;

  Memory(const Dependencies& deps, std::vector<EvictableLister> listers);

  void OnSessionOpened(SessionId session) { sessions_.try_emplace(session); }
  void OnSessionClosed(SessionId session);
  void OnGpuState(SessionId session, const v1::GpuState& state);

  // Allocates the segments of a Buffer. If host memory is short, this evicts, provided that
  // eviction frees enough. Otherwise it waits until the deadline, and then names what is in the
  // way. A shortage on the GPU is not an error.
  void Allocate(Allocation allocation, Reply<Lent> reply);

  // Allocates only a GPU extent, for bytes whose home is in another buffer.
  void AllocateOnGpu(const Allocation& allocation, Reply<Lent> reply) {
    AddExtent(allocation, nullptr, std::move(reply));
  }

  // Call this once nothing more will be written to a buffer, so that its extent can be evicted.
  void Cache(const BufferRef& buffer);

  void RevokeWriter(uint64_t segment);

  // Call this as a step begins, with the step's segment and the number of segments that the
  // training loop will cycle through. If the loop has at least two but not yet all, the next is
  // allocated and faulted in ahead of time, provided that it displaces nothing.
  void PrepareSuccessor(uint64_t segment, int segments_in_loop);

  // Answers with a v1::MapResponse and the descriptor.
  void Map(SessionId session, const v1::MapRequest& request, Reply<DescriptorMessage> reply);

  // Gives all free segments back to the system.
  void Trim(Reply<v1::TrimResponse> reply);

  void Report(Reply<metrics::StatusReport> reply);

 private:
  struct Turn {
    absl::Time end;
    absl::Duration length;
  };
  struct Loan {
    SegmentRef segment;
    Allocation allocation;
    absl::Time since;
    std::optional<SessionId> first_writer;  // Kept after RevokeWriter.
  };
  struct Waiter {
    Allocation allocation;
    Reply<Lent> reply;
    absl::Time since;
    absl::Time overtaken_since;  // Loans made after this time have overtaken the request.
    std::optional<Turn> turn;
    bool yields = false;  // It is waiting out another request's turn.
  };

  void OnHome(Waiter& waiter, SegmentRef home);
  void AddExtent(const Allocation& allocation, SegmentRef home, Reply<Lent> reply);
  void NoteHostStaging(const Allocation& allocation, const std::optional<Finding>& why);
  uint64_t ChooseSize(const Allocation& allocation) const;
  void Serve();
  bool MustYield(const Waiter& waiter, const Waiter& in_turn) const;
  void EndTurnIfDue(Waiter& waiter);
  void GiveTurn(const EvictionCandidates& candidates);
  bool IsOnlyOvertaken(const Waiter& waiter, const EvictionCandidates& candidates) const;
  absl::StatusOr<UniqueFd> Share(SessionId session, const v1::MapRequest& request,
                                 v1::MapResponse& response) const;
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
  std::map<uint64_t, Loan> loans_;                       // By segment.
  std::map<uint64_t, Preparation> preparations_;         // By segment, until it is first lent.
  std::map<uint64_t, EarlyRegistration> registrations_;  // Of segments that are lent.
  Arena host_;
  Quotas quotas_;
  std::map<std::string, GpuCache> gpus_;  // By UUID.
  std::map<SessionId, v1::GpuState> sessions_;
  std::optional<Problem> last_host_staging_;  // So that it is not logged at every step.
  Timer surplus_timer_;
  size_t host_discards_ = 0;  // Those under way.

  std::list<Waiter> waiters_;
  std::vector<std::string> blockers_;
  bool listing_evictable_ = false;
  Timer wait_timer_;
  // The earliest next turn, after one that did not help.
  absl::Time next_turn_ = absl::InfinitePast();
};

}  // namespace rdmad::memory
