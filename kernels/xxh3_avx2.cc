#include "kernels/xxh3.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace rdmad {

uint64_t Xxh3Avx2(const void* data, size_t size_bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size_bytes, seed);
}

}  // namespace rdmad
