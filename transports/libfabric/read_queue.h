#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "transports/libfabric/endpoint.h"
#include "transports/read_source.h"
#include "transports/region_cache.h"

namespace rdmad::libfabric {

// Keeps an endpoint full of RMA reads from one peer. The endpoint is its alone, because closing it
// is the only way to stop a read (PINNED).
class ReadQueue final : public ReadSource {
 public:
  // Targets must be registered in `regions`.
  ReadQueue(std::unique_ptr<Endpoint> endpoint, fi_addr_t holder,
            std::shared_ptr<const RegionCache> regions, absl::Duration stall_timeout);
  ~ReadQueue() override;

  int fd() const override { return -1; }

 private:
  static constexpr size_t kDepth = 32;

  struct Request {
    fi_context2 context;  // First, since a completion points to it. The provider may write here.
    size_t* unfinished;   // Its read's entry in `unfinished_`.
  };

  absl::StatusOr<Poller::Next> Advance() override;
  bool IsDraining() override;
  void Quiesce() override;

  absl::Status Reap();
  absl::Status Post();

  std::unique_ptr<std::array<Request, kDepth>> requests_ =
      std::make_unique<std::array<Request, kDepth>>();
  std::vector<Request*> free_requests_;
  std::unique_ptr<Endpoint> endpoint_;
  const fi_addr_t holder_;
  const std::shared_ptr<const RegionCache> regions_;
  const uint64_t request_bytes_;

  // Requests complete in any order. This counts those of each read that has been started.
  std::deque<size_t> unfinished_;
  size_t failed_requests_ = 0;
  size_t posting_index_ = 0;
  uint64_t posting_offset_bytes_ = 0;
};

}  // namespace rdmad::libfabric
