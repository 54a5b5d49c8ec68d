#pragma once

// The copy kernel: one thread block copies 64 KiB of an entry, and computes its XXH3-64 on the way.
//
// XXH3 reads rounds of 1 KiB. A round has 16 stripes, and a stripe has 4 chunks. XXH3 keeps a pair
// of sums for each chunk position in a stripe, and scrambles the sums between rounds. Within a
// round it only adds, so all threads accumulate in parallel, and four threads then fold the rounds
// in order. The checksum pads blocks to whole rounds, so XXH3's other cases never arise.

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/gpu/chunks.h"

namespace rdmad::gpu {

inline constexpr uint64_t kRoundBytes = 1024;
inline constexpr uint64_t kStripeBytes = 64;
inline constexpr uint32_t kBlockRounds = kBlockBytes / kRoundBytes;
inline constexpr uint32_t kStripeChunks = kStripeBytes / kChunkBytes;

// Neighbouring threads take neighbouring chunks, and a warp takes a round.
inline constexpr uint32_t kRoundThreads = kBatchStrideBytes / kChunkBytes;

struct SharedMemory {
  std::array<std::array<Chunk, kRoundThreads>, kBlockRounds> sums;
  std::array<uint64_t, kStripeChunks> merged;
};

template <typename Memory>
class Block {
 public:
  // `index` counts from the launch's first block.
  RDMAD_HOST_DEVICE Block(Memory& memory, const Launch& launch, uint32_t index,
                          SharedMemory& shared)
      : memory_(memory),
        launch_(launch),
        shared_(shared),
        index_(index),
        entry_(FindEntry<Entry>(memory, launch.table + sizeof(Keys), launch.entry_count,
                                launch.first_block + index)) {
    const uint64_t before = launch.first_block + index - entry_.first_block;
    const uint64_t end = ((before + 1) * kBlockBytes) - entry_.phase_bytes;
    if (before > 0) start_ = end - kBlockBytes;
    if (end < entry_.total_bytes) entry_.total_bytes = end;
    rounds_ = static_cast<uint32_t>((entry_.total_bytes - start_ + kRoundBytes - 1) / kRoundBytes);
  }

  // `all(step)` makes every thread call `step(thread)`, and returns when all have finished.
  template <typename All>
  RDMAD_HOST_DEVICE void Run(All all) const {
    all([&](uint32_t thread) { Copy(thread); });
    if (launch_.hashes == 0) return;
    all([&](uint32_t thread) {
      if (thread < kStripeChunks) shared_.merged[thread] = Fold(thread);
    });
    all([&](uint32_t thread) {
      if (thread == 0) memory_.Store(launch_.hashes + (index_ * sizeof(uint64_t)), Finish());
    });
  }

 private:
  static constexpr uint64_t kScramblePrime = 0x9E37'79B1;
  static constexpr uint64_t kLengthPrime = 0x9E37'79B1'85EB'CA87;
  static constexpr uint64_t kAvalanchePrime = 0x1656'6791'9E37'79F9;

  RDMAD_HOST_DEVICE void Copy(uint32_t thread) const {
    if (entry_.from == Format::kBytes) return CopyAs<NoCast, NoCast>(thread);
    if (entry_.from == Format::kF32) {
      return entry_.to == Format::kBF16 ? CopyAs<F32Bits, BF16Bits>(thread)
                                        : CopyAs<F32Bits, F16Bits>(thread);
    }
    if (entry_.from == Format::kBF16) {
      return entry_.to == Format::kF32 ? CopyAs<BF16Bits, F32Bits>(thread)
                                       : CopyAs<BF16Bits, F16Bits>(thread);
    }
    entry_.to == Format::kF32 ? CopyAs<F16Bits, F32Bits>(thread)
                              : CopyAs<F16Bits, BF16Bits>(thread);
  }

  template <typename From, typename To>
  RDMAD_HOST_DEVICE void CopyAs(uint32_t thread) const {
    const ChunkMover<Memory, From, To> mover(memory_, launch_, entry_);
    const uint32_t lane = thread % kRoundThreads;
    RDMAD_NO_UNROLL
    for (uint32_t round = thread / kRoundThreads; round < rounds_;
         round += kBlockThreads / kRoundThreads) {
      Chunk sum = {};
      RDMAD_NO_UNROLL
      for (uint32_t at = lane * kChunkBytes; at < kRoundBytes;
           at += kBatchChunks * kBatchStrideBytes) {
        mover.Move(start_ + (round * kRoundBytes) + at, [&](uint32_t offset, const Chunk& chunk) {
          if (launch_.hashes != 0) Accumulate(sum, chunk, StripeKey(round, at + offset));
        });
      }
      shared_.sums[round][lane] = sum;
    }
  }

  RDMAD_HOST_DEVICE Chunk LoadKey(uint64_t offset) const {
    return {{memory_.template Load<uint64_t>(launch_.table + offset),
             memory_.template Load<uint64_t>(launch_.table + offset + sizeof(uint64_t))}};
  }

  RDMAD_HOST_DEVICE Chunk StripeKey(uint32_t round, uint32_t at) const {
    const bool is_last = round + 1 == rounds_ && at >= kRoundBytes - kStripeBytes;
    const uint64_t stripe = offsetof(Keys, stripes) + (at / kStripeBytes * sizeof(uint64_t));
    return LoadKey((is_last ? offsetof(Keys, last_stripe) : stripe) + (at % kStripeBytes));
  }

  RDMAD_HOST_DEVICE static void Accumulate(Chunk& sum, const Chunk& data, const Chunk& key) {
    RDMAD_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      const uint64_t keyed = data.words[i] ^ key.words[i];
      sum.words[i] += data.words[1 - i] + ((keyed & UINT32_MAX) * (keyed >> 32U));
    }
  }

  // Takes one chunk position's pair of sums through all the rounds, and merges the pair.
  RDMAD_HOST_DEVICE uint64_t Fold(uint32_t place) const {
    const Chunk key = LoadKey(offsetof(Keys, scramble) + (place * kChunkBytes));
    Chunk state = LoadKey(offsetof(Keys, start) + (place * kChunkBytes));
    for (uint32_t round = 0; round < rounds_; ++round) {
      RDMAD_UNROLL
      for (uint32_t i = 0; i < 2; ++i) {
        uint64_t& word = state.words[i];
        if (round > 0) word = (word ^ (word >> 47U) ^ key.words[i]) * kScramblePrime;
        for (uint32_t lane = 0; lane < kRoundThreads; lane += kStripeChunks) {
          word += shared_.sums[round][lane + place].words[i];
        }
      }
    }
    const Chunk merge = LoadKey(offsetof(Keys, merge) + (place * kChunkBytes));
    const __uint128_t product = static_cast<__uint128_t>(state.words[0] ^ merge.words[0]) *
                                (state.words[1] ^ merge.words[1]);
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64U);
  }

  RDMAD_HOST_DEVICE uint64_t Finish() const {
    uint64_t hash = rounds_ * kRoundBytes * kLengthPrime;
    for (const uint64_t merged : shared_.merged) hash += merged;
    hash = (hash ^ (hash >> 37U)) * kAvalanchePrime;
    return hash ^ (hash >> 32U);
  }

  Memory& memory_;
  const Launch& launch_;
  SharedMemory& shared_;
  const uint32_t index_;
  Entry entry_;         // Its `total_bytes` is cut off at the end of this block.
  uint64_t start_ = 0;  // This block's offset within the entry.
  uint32_t rounds_ = 0;
};

}  // namespace rdmad::gpu
