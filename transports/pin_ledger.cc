#include "transports/pin_ledger.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad {
namespace {

// The daemon's pool for packing pieces needs this much alone, so a lower limit allows no transfer.
constexpr uint64_t kUselessLimitBytes = 64 * kMiB;

// Returns RLIMIT_MEMLOCK, or nullopt if there is no limit or this process may exceed it. Whether
// CAP_IPC_LOCK applies depends on the user namespace, so this tries to lock an oversized PROT_NONE
// range, which allocates nothing. It uses MAP_LOCKED, because older kernels refuse mlock on such a
// range whatever the limit.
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

std::shared_ptr<void> PinLedger::Book(uint64_t size_bytes) {
  pinned_bytes_ += size_bytes;
  return {this,
          [self = shared_from_this(), size_bytes](void*) { self->pinned_bytes_ -= size_bytes; }};
}

absl::Status PinLedger::BlameLimit(const absl::Status& error) const {
  const std::optional<uint64_t> limit = BindingLimit();
  if (!limit) return error;
  return Diagnose(
      Problem::kMemlockLow,
      WithAdvice(error, absl::StrFormat("The daemon may lock only %s, and needs %s and its queues",
                                        FormatBytes(*limit), FormatBytes(pinned_bytes_))));
}

absl::Status ExplainQueueFailure(int error_number, const char* call) {
  absl::Status error = ErrnoError(error_number, call);
  const auto limit =
      error_number == ENOMEM || error_number == EPERM ? BindingLimit() : std::nullopt;
  if (!limit) return error;
  return Diagnose(Problem::kMemlockLow,
                  WithAdvice(error, "The daemon may lock only " + FormatBytes(*limit)));
}

}  // namespace rdmad
