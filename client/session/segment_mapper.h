#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/session/mapped_segment.h"
#include "common/mutex.h"
#include "common/unique_fd.h"

namespace rdmad::session {

// The client's end of the descriptor socket, and so its session. It maps each segment once: the
// daemon reuses segments, and page tables are slow to fill. For the same reason, it maps and pins
// in the background those that the daemon prepares for a young loop's next step. Thread-safe.
class SegmentMapper {
 public:
  explicit SegmentMapper(UniqueFd socket) : socket_(std::move(socket)) {}
  ~SegmentMapper();

  // Call once, first. Returns the session's ID.
  absl::StatusOr<uint64_t> ReadGreeting();

  // The segment must be on loan to this session. `gpu` is the one that will copy, if any.
  absl::StatusOr<MappingRef> Map(uint64_t segment, Access access, Gpu* gpu);

  // The same, for a caller that maps the segment in its own way.
  absl::StatusOr<UniqueFd> Open(uint64_t segment, Access access);

  // True once the daemon has closed its end.
  bool Disconnected() const;

 private:
  using Key = std::tuple<uint64_t, Access, Gpu*>;

  struct Prepared {
    Key key;
    MappingRef mapping;
    MappingRef predecessor;
  };

  // The descriptor is invalid if the daemon refused.
  absl::StatusOr<UniqueFd> Request(const Key& wanted, v1::MapResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<UniqueFd> Borrow(const Key& key, v1::MapResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<MappingRef> MapNew(const Key& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnFirstUse(const MappedSegment& mapping) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // ---- On the sweeper's thread
  void Sweep();
  bool AwaitSweep();
  v1::MapResponse LetGoOfDropped();
  std::vector<Prepared> MapPrepared(const v1::MapResponse& news);
  void Prepare(const Prepared& prepared);

  const UniqueFd socket_;
  Mutex mutex_;
  std::map<Key, MappingRef> mappings_ ABSL_GUARDED_BY(mutex_);
  std::set<Key> unused_ ABSL_GUARDED_BY(mutex_);          // Those that were mapped early.
  std::vector<MappingRef> gone_ ABSL_GUARDED_BY(mutex_);  // For the sweeper to let go of.
  bool answer_overdue_ ABSL_GUARDED_BY(mutex_) = false;
  bool uses_gpu_ ABSL_GUARDED_BY(mutex_) = false;
  // When a loop last used a new segment, after which the daemon may prepare the next.
  absl::Time expecting_since_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::atomic<bool> closing_ = false;
  CondVar wake_;
  std::thread sweeper_;  // From when it first has work.
};

}  // namespace rdmad::session
