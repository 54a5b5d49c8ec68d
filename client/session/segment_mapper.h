#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/mapped_segment.h"
#include "common/unique_fd.h"

namespace rdmad::session {

// The client's end of the descriptor socket, and so its session. It maps each segment once: the
// daemon reuses segments, and page tables are slow to fill. Thread-safe.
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
  // Needs `mutex_`. The descriptor is invalid if the daemon refused.
  absl::StatusOr<UniqueFd> Request(uint64_t segment, Access access, v1::MapResponse& response);
  absl::StatusOr<UniqueFd> Borrow(uint64_t segment, Access access, v1::MapResponse& response);
  void Sweep();

  const UniqueFd socket_;
  std::mutex mutex_;
  std::map<std::tuple<uint64_t, Access, Gpu*>, MappingRef> mappings_;
  std::vector<MappingRef> gone_;  // For the sweeper to let go of.
  bool answer_overdue_ = false;
  bool closing_ = false;
  std::condition_variable closed_;
  std::thread sweeper_;  // From the first mapping for a GPU on.
};

}  // namespace rdmad::session
