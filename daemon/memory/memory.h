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

  // Equal for requests that the same process will map. It gets its old segment back if it can,
  // because filling page tables for another takes several times as long as the copy itself.
  uint64_t affinity = 0;

  std::string gpu;  // The UUID of the GPU that should have an extent of it, if any.
  ModelKey model;   // Whose quotas its host memory counts against.

  // A size that would serve better. It is given only while memory is far from short.
  uint64_t better_size_bytes = 0;

  SessionId client = {};  // Who uses that GPU.
};

struct Lent {
  SegmentRef home;
  SegmentRef on_gpu;                    // May be null, or smaller than the home.
  std::optional<Finding> host_staging;  // Why it is either, if a GPU was asked for.
};

// What host memory an owner of segments could give up, and what stops it from giving up more.
struct EvictionCandidates {
  struct Evictable {
    ModelKey model;
    uint64_t size_bytes = 0;
    std::function<void()> evict;  // Posts to the owner.
    bool is_over = false;         // Its loop is, so it goes before any owner's others.
    std::vector<uint64_t> segments;
    bool only_for_pushes = false;  // A reader that waits for memory elsewhere would lose it.
  };
  std::vector<Evictable> evictable;  // Least valuable first.
  std::vector<std::string> blockers;
  std::vector<uint64_t> kept_segments;  // No wait for readers would free these.
};

// Owns the segments and the budgets. A segment comes back when its last SegmentRef is gone, and is
// then kept for reuse, warm and still registered.
//
// Any request that fits is served, so that one which cannot be does not hold up the rest (ALONE).
// But a request that would fit, were it not for those that have overtaken it, gets a *turn*: for a
// limited time, later requests may not take the room that it needs.
class Memory final : public Actor {
 public:
  // Asks one owner. Earlier owners lose their memory first.
  using EvictableLister = std::function<void(Reply<EvictionCandidates>)>;

  Memory(const Dependencies& deps, std::vector<EvictableLister> listers);

  void OnSessionOpened(SessionId session) { sessions_.try_emplace(session); }
  void OnSessionClosed(SessionId session);
  void OnGpuState(SessionId session, const v1::GpuState& state);

  // Gives the segments of a Buffer. When host memory is short: evicts, if that would be enough, or
  // else waits until the deadline and names what is in the way. A GPU's shortage is no error.
  void Allocate(Allocation allocation, Reply<Lent> reply);

  // The same with no home, for bytes that have one elsewhere.
  void AllocateOnGpu(const Allocation& allocation, Reply<Lent> reply) {
    AddExtent(allocation, nullptr, std::move(reply));
  }

  // Call this once nothing more will be written to a buffer, so that its extent can make way.
  void Cache(const BufferRef& buffer);

  void RevokeWriter(uint64_t segment);

  // Call this as a step begins, with its segment and the number that its loop will go round.
  // Once it has two, and until it has them all, its next is made early if that displaces nothing.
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
    std::optional<SessionId> first_writer;  // Even once it is revoked.
  };
  struct Waiter {
    Allocation allocation;
    Reply<Lent> reply;
    absl::Time since;
    absl::Time overtaken_since;  // Older loans came before it, or outlasted its last turn.
    std::optional<Turn> turn;
    bool yields = false;  // To another's turn.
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
  absl::Time next_turn_ = absl::InfinitePast();  // The earliest, after one that was of no use.
};

}  // namespace rdmad::memory
