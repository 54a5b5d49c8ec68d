#include "common/descriptors.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <cerrno>
#include <utility>

#include "common/status.h"
#include "common/unique_fd.h"

namespace rdmad {
namespace {

// Enough for whatever one new client, segment or connection goes on to need.
constexpr int kFewDescriptors = 8;

size_t CeilingFor(DescriptorUse use, size_t limit) {
  if (use == DescriptorUse::kSegment) return limit - (limit / 8);
  if (use == DescriptorUse::kClient) return limit - (limit / 16);
  return limit;
}

}  // namespace

size_t DescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

// The kernel always allocates the lowest free descriptor number. Opening a few descriptors
// therefore shows how many are in use, in constant time.
absl::Status CheckDescriptorsFor(DescriptorUse use) {
  const UniqueFd first(eventfd(0, EFD_CLOEXEC));
  if (!first.valid() && errno == ENFILE) {
    return ResourceExhausted("this host is out of file descriptors; raise the sysctl fs.file-max");
  }
  int number = first.get();
  for (int found = 1; found < kFewDescriptors && number >= 0; ++found) {
    number = UniqueFd(fcntl(first.get(), F_DUPFD_CLOEXEC, number + 1)).get();
  }
  const size_t limit = DescriptorLimit();
  if (number >= 0 && std::cmp_less(number, CeilingFor(use, limit))) return absl::OkStatus();
  return ResourceExhausted(
      "the daemon is running out of file descriptors, of which it may have %d; close clients or "
      "remove versions, or raise its limit (ulimit -Hn, or LimitNOFILE under systemd)",
      limit);
}

}  // namespace rdmad
