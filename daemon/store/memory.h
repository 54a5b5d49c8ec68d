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
#include "daemon/node_context.h"
#include "daemon/session.h"
#include "daemon/status_report.h"
#include "transports/segment.h"

namespace rdmad {

struct Allocation {
  uint64_t size_bytes = 0;
  std::string purpose;  // For people: "rank 0 of version 7 of model 'policy'".
  absl::Time deadline;
  std::optional<SessionId> writer;  // The one client that may map it for writing.

  // Equal for requests that the same process will map. It gets its old segment back if it can,
  // because filling page tables for another takes several times as long as the copy itself.
  uint64_t affinity = 0;
};

// What an owner of segments could give up, and what stops it from giving up more.
struct Holdings {
  struct Evictable {
    uint64_t size_bytes = 0;
    std::function<void()> evict;  // Posts to the owner.
  };
  std::vector<Evictable> evictable;  // Least valuable first.
  std::vector<std::string> blockers;
};

// Owns the segments and the budget. A segment comes back when its last SegmentRef is gone, and is
// then kept for reuse, warm and still registered.
class Memory final : public Actor {
 public:
  // Asks one owner. Earlier owners lose their memory first.
  using Surveyor = std::function<void(Reply<Holdings>)>;

  Memory(const NodeContext& context, std::vector<Surveyor> surveyors);

  // When the budget is short: evicts, if that would be enough, or else waits until the deadline
  // and names what is in the way.
  void Allocate(Allocation allocation, Reply<SegmentRef> reply);

  void RevokeWriter(uint64_t segment);

  // Answers with a v1::MapResponse and the descriptor.
  void Map(SessionId session, const v1::MapRequest& request, Reply<DescriptorMessage> reply);

  // Gives all free segments back to the system.
  void Trim();

  void Report(Reply<StatusReport> reply);

 private:
  struct Loan {
    SegmentRef segment;
    Allocation allocation;
  };
  struct FreeSegment {
    SegmentRef segment;
    absl::Time since;
    uint64_t affinity = 0;
  };
  struct Waiter {
    Allocation allocation;
    Reply<SegmentRef> reply;
  };

  void Serve();
  std::optional<absl::StatusOr<SegmentRef>> TryToObtain(const Allocation& allocation);
  SegmentRef Lend(SegmentRef segment, Allocation allocation);
  void TakeBack(uint64_t id);
  void DiscardOldestFree();
  void DiscardSurplus();
  void Survey();
  void OnSurvey(const std::vector<Holdings>& owners);
  absl::Status Shortage(const Allocation& allocation) const;

  const NodeContext& context_;
  const uint64_t budget_bytes_;
  const std::vector<Surveyor> surveyors_;
  uint64_t segments_created_ = 0;
  std::map<uint64_t, Loan> loans_;  // By segment.
  uint64_t lent_bytes_ = 0;
  std::list<FreeSegment> free_;  // Oldest first.
  uint64_t free_bytes_ = 0;
  Timer surplus_timer_;

  std::list<Waiter> waiters_;
  std::vector<std::string> blockers_;
  bool surveying_ = false;
  Timer wait_timer_;
};

}  // namespace rdmad
