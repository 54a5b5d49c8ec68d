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

// The client's end of the descriptor socket, whose connection is the session. Thread-safe.
//
// Mappings are cached, because the daemon reuses segments and page tables are slow to fill. For the
// same reason, a background thread (the sweeper) maps and pins the segments that the daemon
// prepares for a training loop's first steps. The sweeper also unmaps segments that the daemon has
// dropped.
class SegmentMapper {
 public:
  explicit SegmentMapper(UniqueFd socket) : socket_(std::move(socket)) {}
  ~SegmentMapper();

  // Returns the session's ID. Call it once, before any other method.
  absl::StatusOr<uint64_t> ReadGreeting();

  // Maps a segment that is on loan to this session. `gpu` is the GPU that will copy to or from the
  // segment, or null.
  absl::StatusOr<MappingRef> Map(uint64_t segment, Access access, Gpu* gpu);

  // Returns the descriptor of a segment that is on loan, for a caller that maps it itself.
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

  // Sends a MapRequest, and forgets the mappings that the answer says are gone. The descriptor is
  // invalid if the daemon refused.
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
  std::set<Key> unused_ ABSL_GUARDED_BY(mutex_);  // Mapped ahead of need, and not used yet.

  // Dropped mappings, for the sweeper to unmap.
  std::vector<MappingRef> gone_ ABSL_GUARDED_BY(mutex_);

  bool answer_overdue_ ABSL_GUARDED_BY(mutex_) = false;
  bool uses_gpu_ ABSL_GUARDED_BY(mutex_) = false;
  // When the client last used a new segment. The daemon may prepare another soon afterwards.
  absl::Time expecting_since_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::atomic<bool> closing_ = false;
  CondVar wake_;
  std::thread sweeper_;  // Started when it first has work.
};

}  // namespace rdmad::session
