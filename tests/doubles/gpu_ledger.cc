#include "tests/doubles/gpu_ledger.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "tests/doubles/host.h"

namespace rdmad::doubles {
namespace {

// One byte of the file stands for this much, and each key has room for 1 TiB.
constexpr uint64_t kLedgerUnitBytes = 65'536;
constexpr uint64_t kUnitsOfKey = 1U << 24U;

int OpenLedger(int gpu) {
  const std::string path = CurrentProfile()->folder + "/gpu-" + std::to_string(gpu) + ".ledger";
  const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (fd < 0) std::abort();
  return fd;
}

}  // namespace

int ClaimGpuMemory(int gpu, uint64_t key, uint64_t size_bytes) {
  const int fd = OpenLedger(gpu);
  const struct flock claim = {
      .l_type = F_RDLCK,
      .l_start = static_cast<off_t>(key * kUnitsOfKey),
      .l_len = static_cast<off_t>(((size_bytes - 1) / kLedgerUnitBytes) + 1)};
  if (fcntl(fd, F_OFD_SETLK, &claim) != 0) std::abort();
  return fd;
}

uint64_t FreeGpuBytes(int gpu) {
  const Gpu described = CurrentProfile()->gpus.at(gpu);
  uint64_t taken_bytes = described.taken_bytes;
  const int fd = OpenLedger(gpu);
  // The kernel names any one lock in a range, which leaves two ranges to ask about.
  std::vector<std::pair<off_t, off_t>> unknown = {{0, std::numeric_limits<off_t>::max()}};
  while (!unknown.empty()) {
    const auto [start, end] = unknown.back();
    unknown.pop_back();
    struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (start >= end || fcntl(fd, F_OFD_GETLK, &found) != 0 || found.l_type == F_UNLCK) continue;
    taken_bytes += found.l_len * kLedgerUnitBytes;
    unknown.emplace_back(start, found.l_start);
    unknown.emplace_back(found.l_start + found.l_len, end);
  }
  close(fd);
  return described.memory_bytes - std::min(taken_bytes, described.memory_bytes);
}

}  // namespace rdmad::doubles
