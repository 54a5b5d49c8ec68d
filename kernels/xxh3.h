#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace rdmad {

// XXH3 takes a long input in rounds of this size.
inline constexpr size_t kXxh3RoundBytes = 1024;

// An XXH3-64, with no seed, of an input of whole rounds that is written somewhere as it is hashed.
struct Xxh3Pass {
  alignas(64) std::array<uint64_t, 8> sums;
  std::byte* target = nullptr;  // Of the next round. A multiple of 16.
  size_t rounds = 0;            // In all.
  size_t rounds_done = 0;
  uint64_t hash = 0;  // Once all are done.
};

// XXH3-64, compiled for one instruction set. All builds give the same results.
struct Xxh3Build {
  uint64_t (*hash)(const void* data, size_t size_bytes, uint64_t seed);

  // Reads the next `rounds` of the input once, and writes them past the cache. Meanwhile it
  // prefetches as much from `next`, which need not be a valid address.
  void (*advance)(Xxh3Pass& pass, const std::byte* input, size_t rounds, uintptr_t next);
};

extern const Xxh3Build kXxh3Baseline;
extern const Xxh3Build kXxh3Avx2;
extern const Xxh3Build kXxh3Avx512;

// The builds that this CPU can run, fastest first.
std::vector<Xxh3Build> SupportedXxh3Builds();
const Xxh3Build& FastestXxh3();

}  // namespace rdmad
