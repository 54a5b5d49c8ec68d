#include "tests/doubles/registration.h"

#include <cerrno>

namespace rdmad::doubles {

std::optional<MemoryRange> MemoryRange::InDmaBuf(int fd, uint64_t offset, uint64_t address,
                                                 size_t size) {
  if (!DmaBufCovers(fd, offset, address, size)) {
    errno = Breach("a registration that its dma-buf does not cover", EINVAL);
    return std::nullopt;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return MemoryRange{reinterpret_cast<void*>(address), size, IdOfDmaBuf(fd)};
}

ibv_mr* AddRegion(ibv_pd* domain, Regions& regions, const MemoryRange& range, bool remote_read,
                  bool sink) {
  const Nic nic = CurrentNic(domain->context->device->name);
  Regions::WaitForPinning(nic, range.size);
  static uint32_t keys_made = 0;
  const auto lock = Lock();
  const uint32_t key = (++keys_made << 8U) | Random(256);
  errno = regions.Add(nic, key,
                      {.data = static_cast<char*>(range.start),
                       .base = reinterpret_cast<uintptr_t>(range.start),
                       .size_bytes = range.size,
                       .remote_read = remote_read,
                       .sink = sink,
                       .dma_buf = range.dma_buf});
  if (errno != 0) return nullptr;
  return new ibv_mr{domain->context, domain, range.start, range.size, /*handle=*/0, key, key};
}

}  // namespace rdmad::doubles
