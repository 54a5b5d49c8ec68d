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
  // `budget_bytes` is the most memory that any one port may be asked to register.
  explicit PinLedger(uint64_t budget_bytes) : budget_bytes_(budget_bytes) {}

  // Checks RLIMIT_MEMLOCK before one of `ports` ports is opened. Returns an error if the limit is
  // too low for any real model, and adds a warning to `info` if the daemon could reach it.
  absl::Status CheckLimit(size_t ports, PortInfo& info) const;

  // Counts bytes that are about to be pinned, for as long as the result lives.
  std::shared_ptr<void> Book(uint64_t size_bytes);

  // Takes the error of a registration that ran out of room. If RLIMIT_MEMLOCK binds this process,
  // names that limit as the cause.
  absl::Status BlameLimit(const absl::Status& error) const;

 private:
  const uint64_t budget_bytes_;
  std::atomic<uint64_t> pinned_bytes_ = 0;
};

// Returns the error for a failed `call` that creates a queue. Queues are pinned memory too, so
// RLIMIT_MEMLOCK may be the cause.
absl::Status ExplainQueueFailure(int error_number, const char* call);

}  // namespace rdmad
