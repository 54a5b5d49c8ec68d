#pragma once

// The kernels for deltas, in the format of kernels/delta.h. One thread block takes one whole piece,
// so no block needs to know how much another has written.

#include <array>
#include <cstdint>

#include "kernels/gpu/chunks.h"

namespace rdmad::gpu {

// The words skipped by a record that changes nothing.
inline constexpr uint32_t kWordsOfFiller = 256;

inline constexpr uint32_t kLiteralStep = 0x80;

// The encoder goes through its piece in rounds. In each, a thread encodes this many words in a row.
inline constexpr uint32_t kThreadWords = 64;
inline constexpr uint32_t kRoundWords = kThreadWords * kBlockThreads;
inline constexpr uint32_t kChunkWords = kChunkBytes / 2;

struct EncodeSharedMemory {
  // The changes among one thread's words.
  struct Span {
    uint32_t first_word;
    uint32_t end_word;
    uint32_t size_bytes;  // The size of their records. Zero if there are none.
    uint32_t after_word;  // The word after the previous record's.
    uint32_t offset_bytes;
  };

  std::array<uint64_t, kRoundWords / kChunkWords> steps;  // A byte for each word.
  std::array<Span, kBlockThreads> spans;
  uint32_t next_word;
  uint32_t size_bytes;
};

// Encodes one piece, and reports the delta's size. It stops early once the size exceeds the entry's
// `delta_bytes`, and then reports a size extrapolated to the whole piece.
template <typename Memory>
class EncodeBlock {
 public:
  RDMAD_HOST_DEVICE EncodeBlock(Memory& memory, const Launch& launch, uint32_t index,
                                EncodeSharedMemory& shared)
      : memory_(memory),
        shared_(shared),
        result_(launch.hashes + (index * sizeof(uint64_t))),
        entry_(memory.template Load<DeltaEntry>(
            launch.table + ((launch.first_block + index) * sizeof(DeltaEntry)))) {}

  // `all` is as in Block::Run.
  template <typename All>
  RDMAD_HOST_DEVICE void Run(All all) const {
    all([&](uint32_t thread) {
      if (thread == 0) shared_.next_word = shared_.size_bytes = 0;
    });
    uint32_t start = 0;
    for (; 2 * start < entry_.size_bytes && Fits(); start += kRoundWords) {
      all([&](uint32_t thread) { Compare(start, thread); });
      all([&](uint32_t thread) { Measure(start, thread); });
      all([&](uint32_t thread) {
        if (thread == 0) PlaceSpans();
      });
      all([&](uint32_t thread) {
        if (Fits()) Write(start, thread);
      });
    }
    all([&](uint32_t thread) {
      const uint64_t size = shared_.size_bytes;
      const bool is_whole = 2 * start >= entry_.size_bytes;
      if (thread == 0)
        memory_.Store(result_, is_whole ? size : size * entry_.size_bytes / 2 / start);
    });
  }

 private:
  RDMAD_HOST_DEVICE bool Fits() const { return shared_.size_bytes <= entry_.delta_bytes; }

  // Bytes beyond the piece's end read as zero.
  RDMAD_HOST_DEVICE uint32_t LoadByte(uint64_t piece, uint32_t at) const {
    return at < entry_.size_bytes ? memory_.template Load<uint8_t>(piece + at) : 0U;
  }

  RDMAD_HOST_DEVICE Chunk LoadChunk(uint64_t piece, uint32_t at) const {
    if (piece % kChunkBytes == 0 && at + kChunkBytes <= entry_.size_bytes) {
      return memory_.template Load<Chunk>(piece + at);
    }
    Chunk chunk = {};
    RDMAD_NO_UNROLL
    for (uint32_t i = 0; i < 8; ++i) {
      chunk.words[0] |= uint64_t{LoadByte(piece, at + i)} << (8 * i);
      chunk.words[1] |= uint64_t{LoadByte(piece, at + 8 + i)} << (8 * i);
    }
    return chunk;
  }

  // Neighbouring threads load neighbouring chunks, which matters most for a base across PCIe.
  RDMAD_HOST_DEVICE void Compare(uint32_t start, uint32_t thread) const {
    for (uint32_t chunk = thread; chunk < shared_.steps.size(); chunk += kBlockThreads) {
      const uint32_t at = 2 * (start + (chunk * kChunkWords));
      const Chunk before = LoadChunk(entry_.base, at);
      const Chunk after = LoadChunk(entry_.piece, at);
      uint64_t steps = 0;
      RDMAD_UNROLL
      for (uint32_t i = 0; i < kChunkWords; ++i) {
        const uint32_t shift = i % 4 * 16;
        const auto step =
            static_cast<int16_t>((after.words[i / 4] >> shift) - (before.words[i / 4] >> shift));
        const uint64_t code = step > -128 && step < 128 ? static_cast<uint8_t>(step) : kLiteralStep;
        steps |= code << (8 * i);
      }
      shared_.steps[chunk] = steps;
    }
  }

  // Calls `use(word, step)` for each of a thread's words that has changed.
  template <typename Use>
  RDMAD_HOST_DEVICE void ForEachChange(uint32_t start, uint32_t thread, Use use) const {
    for (uint32_t at = thread * kThreadWords; at < (thread + 1) * kThreadWords; at += kChunkWords) {
      uint32_t word = start + at;
      for (uint64_t steps = shared_.steps[at / kChunkWords]; steps != 0; steps >>= 8U, ++word) {
        if ((steps & 0xFFU) != 0) use(word, static_cast<uint32_t>(steps & 0xFFU));
      }
    }
  }

  RDMAD_HOST_DEVICE void Measure(uint32_t start, uint32_t thread) const {
    EncodeSharedMemory::Span span = {};
    ForEachChange(start, thread, [&](uint32_t word, uint32_t step) {
      if (span.size_bytes == 0) span.first_word = word;
      span.end_word = word + 1;
      span.size_bytes += step == kLiteralStep ? 4 : 2;
    });
    shared_.spans[thread] = span;
  }

  RDMAD_HOST_DEVICE void PlaceSpans() const {
    uint32_t next_word = shared_.next_word;
    uint32_t size_bytes = shared_.size_bytes;
    for (EncodeSharedMemory::Span& span : shared_.spans) {
      if (span.size_bytes == 0) continue;
      span.after_word = next_word;
      span.offset_bytes = size_bytes;
      size_bytes += ((span.first_word - next_word) / kWordsOfFiller * 2) + span.size_bytes;
      next_word = span.end_word;
    }
    shared_.next_word = next_word;
    shared_.size_bytes = size_bytes;
  }

  RDMAD_HOST_DEVICE void Write(uint32_t start, uint32_t thread) const {
    uint32_t next_word = shared_.spans[thread].after_word;
    uint64_t address = entry_.delta + shared_.spans[thread].offset_bytes;
    const auto put = [&](uint32_t unit) {
      memory_.Store(address, static_cast<uint16_t>(unit));
      address += 2;
    };
    ForEachChange(start, thread, [&](uint32_t word, uint32_t step) {
      for (; word - next_word >= kWordsOfFiller; next_word += kWordsOfFiller) {
        put(kWordsOfFiller - 1);
      }
      put((word - next_word) | (step << 8U));
      if (step == kLiteralStep) {
        put(LoadByte(entry_.piece, 2 * word) | (LoadByte(entry_.piece, (2 * word) + 1) << 8U));
      }
      next_word = word + 1;
    });
  }

  Memory& memory_;
  EncodeSharedMemory& shared_;
  const uint64_t result_;
  const DeltaEntry entry_;
};

struct PatchSharedMemory {
  std::array<uint32_t, kBlockThreads> words;  // How many words each thread's records cover.
};

// Applies a delta to a piece that holds its base. Each thread takes an equal share of the delta's
// 16-bit units. A malformed delta is safe: it gives a piece that fails its checksum.
template <typename Memory>
class PatchBlock {
 public:
  RDMAD_HOST_DEVICE PatchBlock(Memory& memory, const Launch& launch, uint32_t index,
                               PatchSharedMemory& shared)
      : memory_(memory),
        shared_(shared),
        entry_(memory.template Load<DeltaEntry>(
            launch.table + ((launch.first_block + index) * sizeof(DeltaEntry)))) {}

  template <typename All>
  RDMAD_HOST_DEVICE void Run(All all) const {
    all([&](uint32_t thread) {
      uint32_t words = 0;
      ForEachRecord(thread, [&](uint32_t skip, uint32_t, uint32_t) { words += skip + 1; });
      shared_.words[thread] = words;
    });
    all([&](uint32_t thread) {
      uint32_t word = 0;
      for (uint32_t earlier = 0; earlier < thread; ++earlier) word += shared_.words[earlier];
      ForEachRecord(thread, [&](uint32_t skip, uint32_t step, uint32_t literal) {
        Patch(word + skip, step, literal);
        word += skip + 1;
      });
    });
  }

 private:
  RDMAD_HOST_DEVICE uint32_t Unit(uint32_t index) const {
    return memory_.template Load<uint16_t>(entry_.delta + (2 * uint64_t{index}));
  }

  // Calls `use(skip, step, literal)` for each record that starts in a thread's share.
  template <typename Use>
  RDMAD_HOST_DEVICE void ForEachRecord(uint32_t thread, Use use) const {
    const uint32_t units = entry_.delta_bytes / 2;
    const uint32_t share = (units + kBlockThreads - 1) / kBlockThreads;
    const uint32_t first = thread * share;
    const uint32_t end = first + share < units ? first + share : units;
    if (first >= end) return;

    // Find the first record at or after `first`. A unit whose step is not kLiteralStep is always
    // followed by a record. After it, units with that step alternate between record and literal, so
    // the parity of their count decides.
    uint32_t announcing = 0;
    while (announcing < first && Unit(first - announcing - 1) >> 8U == kLiteralStep) ++announcing;

    for (uint32_t at = first + (announcing % 2); at < end; ++at) {
      const uint32_t record = Unit(at);
      const bool has_literal = record >> 8U == kLiteralStep && at + 1 < units;
      use(record & 0xFFU, record >> 8U, has_literal ? Unit(++at) : 0);
    }
  }

  RDMAD_HOST_DEVICE void Patch(uint32_t word, uint32_t step, uint32_t literal) const {
    const uint64_t at = 2 * uint64_t{word};
    if (step == 0 || at >= entry_.size_bytes) return;
    at + 1 == entry_.size_bytes ? Change<uint8_t>(entry_.piece + at, step, literal)
                                : Change<uint16_t>(entry_.piece + at, step, literal);
  }

  template <typename Word>
  RDMAD_HOST_DEVICE void Change(uint64_t address, uint32_t step, uint32_t literal) const {
    const auto stepped = [&] {
      return static_cast<Word>(memory_.template Load<Word>(address) + static_cast<int8_t>(step));
    };
    memory_.Store(address, step == kLiteralStep ? static_cast<Word>(literal) : stepped());
  }

  Memory& memory_;
  PatchSharedMemory& shared_;
  const DeltaEntry entry_;
};

}  // namespace rdmad::gpu
