#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transports/transport.h"

namespace rdmad {

// Accounts for the memory that NICs pin. The kernel adds every registration to one total for the
// process, so a segment on eight NICs counts eight times against RLIMIT_MEMLOCK. Thread-safe.
class PinLedger : public std::enable_shared_from_this<PinLedger> {
 public:
  // `budget_bytes` is the most that any one port may be asked to register.
  explicit PinLedger(uint64_t budget_bytes) : budget_bytes_(budget_bytes) {}

  // Before one of `ports` is opened: an error if the limit is too low for any real model, and a
  // warning in `info` if it could be reached.
  absl::Status CheckLimit(size_t ports, PortInfo& info) const;

  // Counts bytes that are about to be pinned, for as long as the result lives.
  std::shared_ptr<void> Book(uint64_t size_bytes);

  // Marks a registration's failure for want of room as the limit's, if there is one in force.
  absl::Status BlameLimit(const absl::Status& error) const;

 private:
  const uint64_t budget_bytes_;
  std::atomic<uint64_t> pinned_bytes_ = 0;
};

// For a call that makes a queue, which is pinned memory too.
absl::Status ExplainQueueFailure(int error_number, const char* call);

}  // namespace rdmad
