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
class PinLedger {
 public:
  // `budget_bytes` is the most that any one port may be asked to register.
  explicit PinLedger(uint64_t budget_bytes) : budget_bytes_(budget_bytes) {}

  // Before one of `ports` is opened: an error if the limit is too low for any real model, and a
  // warning in `info` if it could be reached.
  absl::Status CheckLimit(size_t ports, PortInfo& info) const;

  // One port's share of the ledger.
  class Account : public std::enable_shared_from_this<Account> {
   public:
    Account(std::shared_ptr<PinLedger> ledger, std::string port, uint64_t max_regions)
        : ledger_(std::move(ledger)), port_(std::move(port)), max_regions_(max_regions) {}

    // Books regions that are about to be registered, for as long as the result lives.
    absl::StatusOr<std::shared_ptr<void>> Book(uint64_t regions, const Segment& segment);

    // The error for a booked registration that `call` then failed.
    absl::Status Explain(int error_number, const char* call, const Segment& segment) const;

    std::map<std::string, std::string> Usage() const;

   private:
    const std::shared_ptr<PinLedger> ledger_;
    const std::string port_;
    const uint64_t max_regions_;
    std::atomic<uint64_t> regions_ = 0;
    std::atomic<uint64_t> size_bytes_ = 0;
  };

 private:
  const uint64_t budget_bytes_;
  std::atomic<uint64_t> pinned_bytes_ = 0;
};

// For a call that makes a queue, which is pinned memory too.
absl::Status ExplainQueueFailure(int error_number, const char* call);

}  // namespace rdmad
