#include "tests/transports/heap_count.h"

#include <atomic>
#include <cerrno>
#include <cstddef>

namespace {

std::atomic<uint64_t> heap_allocations = 0;

void* Counted(void* block) {
  heap_allocations.fetch_add(1, std::memory_order_relaxed);
  return block;
}

}  // namespace

uint64_t rdmad::test::CountAllocations() { return heap_allocations; }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-*)
extern "C" {

// glibc's own, under their other names.
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept { return Counted(__libc_malloc(size)); }
void* calloc(size_t count, size_t size) noexcept { return Counted(__libc_calloc(count, size)); }
void* realloc(void* block, size_t size) noexcept { return Counted(__libc_realloc(block, size)); }
void* memalign(size_t alignment, size_t size) noexcept {
  return Counted(__libc_memalign(alignment, size));
}
void* aligned_alloc(size_t alignment, size_t size) noexcept { return memalign(alignment, size); }
int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  *block = memalign(alignment, size);
  return *block == nullptr ? ENOMEM : 0;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-*)
