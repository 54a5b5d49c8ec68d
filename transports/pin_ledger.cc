#include "transports/pin_ledger.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad {
namespace {

// The pack pool alone is this large.
constexpr uint64_t kUselessLimitBytes = 64 * kMiB;

// Nothing if there is no limit, or if this process may exceed it. Whether CAP_IPC_LOCK counts
// depends on the user namespace, so this finds out by trying, on pages that never exist. mlock
// would not do: older kernels refuse it such pages whatever the limit.
std::optional<uint64_t> BindingLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur > 16 * kTiB) return std::nullopt;
  const size_t size = limit.rlim_cur + kMiB;
  void* range = mmap(nullptr, size, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_LOCKED, -1, 0);
  if (range == MAP_FAILED) return limit.rlim_cur;
  munmap(range, size);
  return std::nullopt;
}

bool MayBeTheLimit(int error_number) { return error_number == ENOMEM || error_number == EPERM; }

}  // namespace

absl::Status PinLedger::CheckLimit(size_t ports, PortInfo& info) const {
  const std::optional<uint64_t> limit = BindingLimit();
  if (!limit || *limit / ports >= budget_bytes_ + kUselessLimitBytes) return absl::OkStatus();
  const std::string message = absl::StrFormat(
      "the daemon may lock only %s (RLIMIT_MEMLOCK) and lacks CAP_IPC_LOCK, but may need %s: its "
      "budget and pool, once for each of %d ports",
      FormatBytes(*limit), FormatBytes((budget_bytes_ + kUselessLimitBytes) * ports), ports);
  if (*limit <= kUselessLimitBytes) return Finding{Problem::kMemlockLow, message}.ToError();
  info.findings.push_back({Problem::kMemlockTight, message});
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<void>> PinLedger::Account::Book(uint64_t regions,
                                                               const Segment& segment) {
  // A GPU's memory does not count against the limit.
  const uint64_t size_bytes = segment.gpu() == nullptr ? segment.size_bytes() : 0;
  const uint64_t before = regions_.fetch_add(regions);
  size_bytes_ += size_bytes;
  ledger_->pinned_bytes_ += size_bytes;
  std::shared_ptr<void> booking(this, [self = shared_from_this(), regions, size_bytes](void*) {
    self->regions_ -= regions;
    self->size_bytes_ -= size_bytes;
    self->ledger_->pinned_bytes_ -= size_bytes;
  });
  if (before + regions <= max_regions_) return booking;
  return Diagnose(Problem::kTooManyRegistrations,
                  ResourceExhausted("%s has %d memory regions, needs %d more, and may have %d",
                                    port_, before, regions, max_regions_));
}

absl::Status PinLedger::Account::Explain(int error_number, const char* call,
                                         const Segment& segment) const {
  absl::Status error = ResourceExhausted("registering %s with %s, which would make %d regions: %s",
                                         FormatBytes(segment.size_bytes()), port_, regions_.load(),
                                         ErrnoError(error_number, call).message());
  if (segment.gpu() != nullptr) return error;
  if (const auto limit = MayBeTheLimit(error_number) ? BindingLimit() : std::nullopt) {
    return Diagnose(
        Problem::kMemlockLow,
        WithAdvice(error,
                   absl::StrFormat("The daemon may lock only %s, and needs %s and its queues",
                                   FormatBytes(*limit), FormatBytes(ledger_->pinned_bytes_))));
  }
  // With no limit in the way, these mean that the NIC has run out of keys or translations.
  const bool exhausted = error_number == ENOMEM || error_number == EAGAIN;
  return Diagnose(exhausted ? Problem::kTooManyRegistrations : Problem::kRegistrationFailed, error);
}

std::map<std::string, std::string> PinLedger::Account::Usage() const {
  return {{"memory_regions", absl::StrCat(regions_.load())},
          {"registered_bytes", absl::StrCat(size_bytes_.load())}};
}

absl::Status ExplainQueueFailure(int error_number, const char* call) {
  absl::Status error = ErrnoError(error_number, call);
  const auto limit = MayBeTheLimit(error_number) ? BindingLimit() : std::nullopt;
  if (!limit) return error;
  return Diagnose(Problem::kMemlockLow,
                  WithAdvice(error, "The daemon may lock only " + FormatBytes(*limit)));
}

}  // namespace rdmad
