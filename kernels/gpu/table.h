#pragma once

// The table that describes one launch's work. It lies in GPU memory. A copy table holds the hash's
// keys, an entry for each copy, and then the entries' outer axes. An FP8 table holds entries, and
// then their given scales. The other kernels' tables hold only entries.

#include <array>
#include <cstdint>

namespace rdmad::gpu {

enum class Kernel : uint8_t { kCopy, kFp8, kEncode, kPatch };
inline constexpr std::array<const char*, 4> kKernelNames = {"rdmad_copy", "rdmad_fp8",
                                                            "rdmad_encode", "rdmad_patch"};

// Each thread block copies and hashes this much of one entry, which is one block of the checksum.
inline constexpr uint64_t kBlockBytes = 65'536;
inline constexpr uint32_t kBlockThreads = 128;

// What a thread loads or stores at once, where alignment allows.
inline constexpr uint64_t kChunkBytes = 16;

enum class Format : uint8_t { kBytes, kF32, kBF16, kF16 };

enum class Output : uint8_t {
  kNone,    // The source is only hashed.
  kExact,   // Exactly the target's bytes are written.
  kPadded,  // The target is dense and aligned, and zeros fill its last chunk.
};

struct Axis {
  uint64_t count;
  int64_t source_stride_bytes;
  int64_t target_stride_bytes;
};

// The GPU's form of a CopyOp. Sizes are measured in the target.
struct alignas(kChunkBytes) Entry {
  uint64_t first_block;  // Counted over the whole table. It must come first, for FindEntry.
  uint64_t source;
  uint64_t target;
  uint64_t run_bytes;
  uint64_t total_bytes;
  Axis inner;
  uint32_t outer_axes;   // A byte offset into the table.
  uint16_t phase_bytes;  // The first block is short by this much. A multiple of kChunkBytes.
  uint8_t axis_count;
  Format from;
  Format to;

  // The widest access, up to 8 bytes, that every run's alignment allows. In a cast, one element.
  uint8_t unit_bytes;

  bool by_chunks;  // Every run starts on a multiple of kChunkBytes, on both sides.
};

// The GPU's form of an Fp8Op.
struct alignas(kChunkBytes) Fp8Entry {
  uint64_t first_block;  // As in an Entry.
  uint64_t source;
  uint64_t rows;
  uint64_t columns;
  int64_t row_stride_bytes;
  int64_t column_stride_bytes;
  uint64_t target;
  uint64_t target_stride_bytes;
  uint64_t scales;
  uint64_t scales_stride_bytes;
  float scale;
  uint32_t given_scales;  // The byte offset of a dense array in the table, or zero.
  Format from;
};

// The GPU's form of an EncodeOp or a PatchOp.
struct alignas(kChunkBytes) DeltaEntry {
  uint64_t base;
  uint64_t piece;
  uint64_t delta;
  uint32_t size_bytes;
  uint32_t delta_bytes;
};

// XXH3's starting state and its secret, as the words that each step takes.
struct alignas(kChunkBytes) Keys {
  std::array<uint64_t, 8> start;
  std::array<uint64_t, 24> stripes;  // Stripe s uses words s to s + 7.
  std::array<uint64_t, 8> last_stripe;
  std::array<uint64_t, 8> scramble;
  std::array<uint64_t, 8> merge;
};

// A kernel's only argument. In place of hashes, the FP8 kernel reports each block's largest
// magnitude, and the encoder each delta's size.
struct Launch {
  uint64_t table;
  uint64_t first_block;  // The table's block that this launch starts with.
  uint64_t hashes;       // Room for a hash of each of this launch's blocks, or zero for none.
  uint32_t entry_count;
  Output output;
};

}  // namespace rdmad::gpu
