#pragma once

// The body of an Xxh3Build. Each file that includes it is compiled for a different instruction set.

#include <cstring>

#include "kernels/xxh3.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace rdmad {
namespace {  // NOLINT(*-namespaces,*-anonymous-namespace-in-header): the builds must not merge.

inline uint64_t Hash(const void* data, size_t size_bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size_bytes, seed);
}

#ifdef __AVX512F__
using Vector = __m512i;
#elif defined(__AVX2__)
using Vector = __m256i;
#else
using Vector = uint64_t __attribute__((vector_size(16), may_alias));
#endif

// Hashes and writes one stripe, which stays in registers in between.
[[gnu::always_inline]] inline void TakeStripe(uint64_t* sums, const std::byte* input,
                                              std::byte* target, size_t secret_offset) {
  Vector stripe[XXH_STRIPE_LEN / sizeof(Vector)];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 4
  for (size_t i = 0; i < XXH_STRIPE_LEN / sizeof(Vector); ++i) {
    std::memcpy(&stripe[i], input + (i * sizeof(Vector)), sizeof(Vector));
  }
  XXH3_accumulate_512(sums, stripe, &XXH3_kSecret[secret_offset]);
#ifdef __x86_64__
#pragma GCC unroll 4
  for (size_t i = 0; i < XXH_STRIPE_LEN / sizeof(__m128i); ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(target) + i,
                     reinterpret_cast<const __m128i*>(stripe)[i]);
  }
#else
  std::memcpy(target, stripe, sizeof(stripe));
#endif
}

inline void Advance(Xxh3Pass& pass, const std::byte* input, size_t rounds, uintptr_t next) {
  constexpr size_t kStripes = kXxh3RoundBytes / XXH_STRIPE_LEN;
  constexpr size_t kScrambleOffset = sizeof(XXH3_kSecret) - XXH_STRIPE_LEN;
  alignas(64) uint64_t sums[] = XXH3_INIT_ACC;  // NOLINT(*-avoid-c-arrays)
  if (pass.rounds_done > 0) std::memcpy(sums, &pass.sums, sizeof(sums));
  std::byte* target = pass.target;
  for (; rounds > 0; --rounds) {
    const bool is_last = ++pass.rounds_done == pass.rounds;
#pragma GCC unroll 16
    for (size_t i = 0; i < kStripes; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(next));  // NOLINT(*-no-int-to-ptr)
      TakeStripe(sums, input, target,
                 is_last && i == kStripes - 1 ? kScrambleOffset - XXH_SECRET_LASTACC_START
                                              : i * XXH_SECRET_CONSUME_RATE);
      input += XXH_STRIPE_LEN;
      target += XXH_STRIPE_LEN;
      next += XXH_STRIPE_LEN;
    }
    if (!is_last) XXH3_scrambleAcc(sums, &XXH3_kSecret[kScrambleOffset]);
  }
  pass.target = target;
  std::memcpy(&pass.sums, sums, sizeof(sums));
  if (pass.rounds_done < pass.rounds) return;
  pass.hash = XXH3_mergeAccs(sums, &XXH3_kSecret[XXH_SECRET_MERGEACCS_START],
                             pass.rounds * kXxh3RoundBytes * XXH_PRIME64_1);
}

}  // namespace
}  // namespace rdmad
