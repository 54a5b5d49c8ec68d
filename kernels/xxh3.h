#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace rdmad {

// XXH3 takes a long input in rounds of this size.
inline constexpr size_t kXxh3RoundBytes = 1024;

// The state of an unseeded XXH3-64 that copies its input as it hashes. The input is whole rounds.
struct Xxh3Pass {
  alignas(64) std::array<uint64_t, 8> sums;
  std::byte* target = nullptr;  // Where the next round is written. A multiple of 16.
  size_t rounds = 0;            // The input's total.
  size_t rounds_done = 0;
  uint64_t hash = 0;  // Set once all rounds are done.
};

// XXH3-64, compiled for one instruction set. All builds give the same results.
struct Xxh3Build {
  uint64_t (*hash)(const void* data, size_t size_bytes, uint64_t seed);

  // Hashes the next `rounds` of the input, reading it once, and writes them with non-temporal
  // stores. Meanwhile prefetches as many bytes from `next`, which need not be a valid address.
  void (*advance)(Xxh3Pass& pass, const std::byte* input, size_t rounds, uintptr_t next);
};

extern const Xxh3Build kXxh3Baseline;
extern const Xxh3Build kXxh3Avx2;
extern const Xxh3Build kXxh3Avx512;

// The builds that this CPU can run, fastest first.
std::vector<Xxh3Build> SupportedXxh3Builds();
const Xxh3Build& FastestXxh3();

}  // namespace rdmad
