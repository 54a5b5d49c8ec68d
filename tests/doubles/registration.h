#pragma once

// What the verbs and EFA doubles do alike to register memory. Failures are null, with errno.

#include <infiniband/verbs.h>

#include "tests/doubles/wire.h"

namespace rdmad::doubles {

struct MemoryRange {
  // Nothing if the dma-buf does not cover it.
  static std::optional<MemoryRange> InDmaBuf(int fd, uint64_t offset, uint64_t address,
                                             size_t size);

  void* start = nullptr;
  size_t size = 0;
  uint64_t dma_buf = 0;  // Its ID, if there is one.
};

// Takes as long as pinning would. Both of the result's keys are the one that `regions` has it by.
// `sink` is whether reads may fill it. Not under the lock.
ibv_mr* AddRegion(ibv_pd* domain, Regions& regions, const MemoryRange& range, bool remote_read,
                  bool sink);

}  // namespace rdmad::doubles
