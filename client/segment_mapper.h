#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "common/unique_fd.h"

namespace rdmad::internal {

using MappingRef = std::shared_ptr<const Mapping>;

// The client's end of the descriptor socket, and so its session. It maps each segment once: the
// daemon reuses segments, and page tables are slow to fill. Thread-safe.
class SegmentMapper {
 public:
  explicit SegmentMapper(UniqueFd socket) : socket_(std::move(socket)) {}

  // Call once, first. Returns the session's ID.
  absl::StatusOr<uint64_t> ReadGreeting();

  // The segment must be on loan to this session.
  absl::StatusOr<MappingRef> Map(uint64_t segment, Access access);

  // The same, for a caller that maps the segment in its own way.
  absl::StatusOr<UniqueFd> Open(uint64_t segment, Access access);

  // True once the daemon has closed its end.
  bool Disconnected() const;

 private:
  absl::StatusOr<UniqueFd> Request(uint64_t segment, Access access);  // Needs `mutex_`.

  const UniqueFd socket_;
  std::mutex mutex_;
  std::map<std::pair<uint64_t, Access>, MappingRef> mappings_;
  bool answer_overdue_ = false;
};

}  // namespace rdmad::internal
