#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "transports/segment.h"

namespace rdmad::parts {

// The checksums of the ranges of one sealed segment that have been read in place, so that a range
// which many nodes want is hashed once. Thread-safe.
class ChecksumMemo {
 public:
  std::optional<uint64_t> Find(const Slice& range) const {
    const MutexLock lock(mutex_);
    const auto found = known_.find({range.offset_bytes, range.size_bytes});
    return found == known_.end() ? std::nullopt : std::optional(found->second);
  }

  void Add(const Slice& range, uint64_t checksum) {
    const MutexLock lock(mutex_);
    if (known_.size() > range.segment->size_bytes() / kBytesForEachEntry) return;  // BOUNDED
    known_[{range.offset_bytes, range.size_bytes}] = checksum;
  }

 private:
  // The memo has at most about one entry for each this many bytes of the segment.
  static constexpr uint64_t kBytesForEachEntry = uint64_t{128} * 1024;

  mutable Mutex mutex_;
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, uint64_t> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::parts
