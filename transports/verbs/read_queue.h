#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "transports/read_source.h"
#include "transports/region_cache.h"
#include "transports/verbs/queue_pair.h"

namespace rdmad::verbs {

// Keeps one queue pair full of RDMA READs. Reads are cut into requests that the port can carry and
// that lie within one memory region at each end. All the requests that fit are posted in one call.
// The completion watcher steps this source when some complete.
class ReadQueue final : public ReadSource {
 public:
  // Targets must be registered in `regions`.
  static std::shared_ptr<ReadQueue> Create(std::unique_ptr<QueuePair> pair,
                                           std::shared_ptr<const RegionCache> regions,
                                           absl::Duration stall_timeout);

  ReadQueue(std::unique_ptr<QueuePair> pair, std::shared_ptr<const RegionCache> regions,
            absl::Duration stall_timeout);
  ~ReadQueue() override;

  int fd() const override { return -1; }

 private:
  absl::StatusOr<Poller::Next> Advance() override;
  void Quiesce() override;

  absl::Status Reap();
  absl::Status Post();
  void FinishCompletedReads();

  const std::unique_ptr<QueuePair> pair_;
  const std::shared_ptr<const RegionCache> regions_;
  const uint64_t request_bytes_;

  // RC completes requests in the order of posting, so two cursors into reads() are all the state.
  size_t posting_index_ = 0;
  uint64_t posting_offset_bytes_ = 0;
  uint64_t completed_bytes_ = 0;  // Counted from the start of the oldest read.
  size_t requests_in_flight_ = 0;
};

}  // namespace rdmad::verbs
