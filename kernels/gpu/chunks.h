#pragma once

// How a GPU thread finds, casts and moves its 16-byte chunks of an entry.
//
// Every access goes through a `Memory`, with Load<T>(address) and Store(address, value), so that
// tests can run this same code on the CPU and check each access's bounds and alignment.

#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/float_bits.h"
#include "kernels/gpu/table.h"
#include "kernels/host_device.h"

namespace rdmad::gpu {

template <uint64_t kSizeBytes>
struct alignas(kSizeBytes < kChunkBytes ? kSizeBytes : kChunkBytes) Words {
  std::array<uint64_t, kSizeBytes / 8> words;
};

using Chunk = Words<kChunkBytes>;

// A thread loads a batch of this many chunks, this far apart, before it uses the first. At this
// stride each load or store of a warp covers 512 contiguous bytes, and a warp's batch is one round
// of the hash. This was the fastest of the shapes timed on an H200. Shared memory grows with the
// stride: here it is 32 KiB of the 48 that a thread block may have.
inline constexpr uint32_t kBatchChunks = 2;
inline constexpr uint32_t kBatchStrideBytes = 512;

// Returns the last of `count` entries that starts at or before `block`, which skips empty entries.
template <typename Record, typename Memory>
RDMAD_HOST_DEVICE Record FindEntry(Memory& memory, uint64_t entries, uint32_t count,
                                   uint64_t block) {
  uint32_t first = 0;
  while (count > 1) {
    const uint32_t half = count / 2;
    const auto begins = memory.template Load<uint64_t>(entries + ((first + half) * sizeof(Record)));
    if (begins <= block) first += half;
    count -= half;
  }
  return memory.template Load<Record>(entries + (first * sizeof(Record)));
}

// Stands for both types of a copy that does not cast.
struct NoCast {
  using Storage = uint64_t;
};

// Copies an entry whose elements are `From` in the source, and `To` in the target.
template <typename Memory, typename From, typename To>
class ChunkMover {
 public:
  RDMAD_HOST_DEVICE ChunkMover(Memory& memory, const Launch& launch, const Entry& entry)
      : memory_(memory), launch_(launch), entry_(entry) {}

  // Moves the batch that starts at byte `at` of the entry. Calls `use(offset, chunk)` for each
  // chunk of output, with its offset from `at`. Bytes beyond the entry's end are zero.
  template <typename Use>
  RDMAD_HOST_DEVICE void Move(uint64_t at, Use use) const {
    constexpr uint64_t kSpanBytes = ((kBatchChunks - 1) * kBatchStrideBytes) + kChunkBytes;
    if (!entry_.by_chunks || at + kSpanBytes > entry_.total_bytes) {
      RDMAD_NO_UNROLL
      for (uint32_t offset = 0; offset < kSpanBytes; offset += kBatchStrideBytes) {
        use(offset, at + offset < entry_.total_bytes ? MoveByUnits(at + offset) : Chunk{});
      }
      return;
    }

    std::array<SourceChunk, kBatchChunks> loaded;
    std::array<uint64_t, kBatchChunks> targets;
    RDMAD_UNROLL
    for (uint32_t i = 0; i < kBatchChunks; ++i) {
      const Addresses place = Locate(at + (i * kBatchStrideBytes));
      loaded[i] = memory_.template Load<SourceChunk>(place.source);
      targets[i] = place.target;
    }
    RDMAD_UNROLL
    for (uint32_t i = 0; i < kBatchChunks; ++i) {
      const Chunk chunk = Convert(loaded[i]);
      if (launch_.output != Output::kNone) memory_.Store(targets[i], chunk);
      use(i * kBatchStrideBytes, chunk);
    }
  }

 private:
  using Source = typename From::Storage;
  using Target = typename To::Storage;
  using SourceChunk = Words<kChunkBytes * sizeof(Source) / sizeof(Target)>;
  static constexpr bool kCasts = !std::is_same_v<From, To>;

  struct Addresses {
    uint64_t source;
    uint64_t target;
  };

  RDMAD_HOST_DEVICE Addresses Locate(uint64_t at) const {
    uint64_t run = entry_.axis_count == 0 ? 0 : at / entry_.run_bytes;
    const uint64_t skip = at - (run * entry_.run_bytes);
    Addresses place = {entry_.source + (kCasts ? skip / sizeof(Target) * sizeof(Source) : skip),
                       entry_.target + skip};
    Axis axis = entry_.inner;
    RDMAD_NO_UNROLL
    for (uint32_t outer = 0; outer + 1 < entry_.axis_count; ++outer) {
      Advance(place, axis, run % axis.count);
      run /= axis.count;
      axis =
          memory_.template Load<Axis>(launch_.table + entry_.outer_axes + (outer * sizeof(Axis)));
    }
    Advance(place, axis, run);
    return place;
  }

  // Unsigned wrap-around gives the right address for a negative stride.
  RDMAD_HOST_DEVICE static void Advance(Addresses& place, const Axis& axis, uint64_t steps) {
    place.source += steps * static_cast<uint64_t>(axis.source_stride_bytes);
    place.target += steps * static_cast<uint64_t>(axis.target_stride_bytes);
  }

  RDMAD_HOST_DEVICE static uint64_t CastElement(Source given) {
    return static_cast<Target>(To::FromF32(From::ToF32(given)));
  }

  RDMAD_HOST_DEVICE static Chunk Convert(const SourceChunk& given) {
    if constexpr (kCasts) {
      Chunk chunk = {};
      RDMAD_UNROLL
      for (uint64_t i = 0; i < kChunkBytes / sizeof(Target); ++i) {
        const uint64_t from = i * sizeof(Source);
        const auto element = static_cast<Source>(given.words[from / 8] >> (from % 8 * 8));
        Insert(chunk, i * sizeof(Target), CastElement(element));
      }
      return chunk;
    } else {
      return given;
    }
  }

  // Avoids indexing `words` by a variable, which would move the chunk out of registers.
  RDMAD_HOST_DEVICE static void Insert(Chunk& chunk, uint64_t at, uint64_t unit) {
    const uint64_t shifted = unit << (at % 8 * 8);
    chunk.words[0] |= at < 8 ? shifted : 0;
    chunk.words[1] |= at < 8 ? 0 : shifted;
  }

  // The slow path, for an entry's ragged end, and for runs that are short or unaligned.
  RDMAD_HOST_DEVICE Chunk MoveByUnits(uint64_t start) const {
    Chunk chunk = {};
    RDMAD_NO_UNROLL
    for (uint64_t at = 0; at < kChunkBytes && start + at < entry_.total_bytes;
         at += entry_.unit_bytes) {
      const Addresses place = Locate(start + at);
      const uint64_t unit = LoadUnit(place.source);
      if (launch_.output == Output::kExact) StoreUnit(place.target, unit);
      Insert(chunk, at, unit);
    }
    if (launch_.output == Output::kPadded) memory_.Store(entry_.target + start, chunk);
    return chunk;
  }

  RDMAD_HOST_DEVICE uint64_t LoadUnit(uint64_t address) const {
    if constexpr (kCasts) {
      return CastElement(memory_.template Load<Source>(address));
    } else {
      if (entry_.unit_bytes == 1) return memory_.template Load<uint8_t>(address);
      if (entry_.unit_bytes == 2) return memory_.template Load<uint16_t>(address);
      if (entry_.unit_bytes == 4) return memory_.template Load<uint32_t>(address);
      return memory_.template Load<uint64_t>(address);
    }
  }

  RDMAD_HOST_DEVICE void StoreUnit(uint64_t address, uint64_t unit) const {
    if (entry_.unit_bytes == 1) return memory_.Store(address, static_cast<uint8_t>(unit));
    if (entry_.unit_bytes == 2) return memory_.Store(address, static_cast<uint16_t>(unit));
    if (entry_.unit_bytes == 4) return memory_.Store(address, static_cast<uint32_t>(unit));
    memory_.Store(address, unit);
  }

  Memory& memory_;
  const Launch& launch_;
  const Entry& entry_;
};

}  // namespace rdmad::gpu
