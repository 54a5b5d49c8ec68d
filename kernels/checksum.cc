#include "kernels/checksum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "kernels/xxh3.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace rdmad {
namespace {

static_assert(std::endian::native == std::endian::little);

// 2 MiB for each task of the thread pool, as for copies.
constexpr size_t kBlocksPerTask = 32;

uint64_t Xxh3(std::span<const std::byte> data, uint64_t seed) {
  return FastestXxh3().hash(data.data(), data.size(), seed);
}

// Fills `hashes` from the blocks at the start of `data`.
void HashBlocks(std::span<const std::byte> data, std::span<uint64_t> hashes) {
  for (uint64_t& hash : hashes) {
    const size_t size = std::min<size_t>(data.size(), kChecksumBlockBytes);
    hash = HashBlock(data.first(size));
    data = data.subspan(size);
  }
}

}  // namespace

std::vector<Xxh3Build> SupportedXxh3Builds() {
  std::vector<Xxh3Build> builds;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) builds.push_back(kXxh3Avx512);
  if (__builtin_cpu_supports("avx2")) builds.push_back(kXxh3Avx2);
#endif
  builds.push_back(kXxh3Baseline);
  return builds;
}

const Xxh3Build& FastestXxh3() {
  static const Xxh3Build fastest = SupportedXxh3Builds().front();
  return fastest;
}

uint64_t Checksum(std::span<const std::byte> data) {
  std::vector<uint64_t> hashes(CeilDiv(data.size(), kChecksumBlockBytes));
  HashBlocks(data, hashes);
  return CombineBlockHashes(hashes, data.size());
}

uint64_t Checksum(std::span<const std::byte> data, ThreadPool& pool) {
  std::vector<uint64_t> hashes(CeilDiv(data.size(), kChecksumBlockBytes));
  pool.ParallelFor(CeilDiv(hashes.size(), kBlocksPerTask), [&](size_t task) {
    const size_t first = task * kBlocksPerTask;
    HashBlocks(data.subspan(first * kChecksumBlockBytes),
               std::span(hashes).subspan(first, std::min(kBlocksPerTask, hashes.size() - first)));
  });
  return CombineBlockHashes(hashes, data.size());
}

uint64_t HashBlock(std::span<const std::byte> block) {
  if (block.size() % kChecksumPaddingBytes == 0) return Xxh3(block, 0);
  std::array<std::byte, kChecksumBlockBytes> room;
  const auto padded = std::span(room).first(RoundUp(block.size(), kChecksumPaddingBytes));
  std::memcpy(padded.data(), block.data(), block.size());
  std::ranges::fill(padded.subspan(block.size()), std::byte{0});
  return Xxh3(padded, 0);
}

uint64_t CombineBlockHashes(std::span<const uint64_t> hashes, uint64_t size_bytes) {
  return Xxh3(std::as_bytes(hashes), size_bytes);
}

Fingerprint FingerprintOf(absl::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return absl::MakeUint128(hash.high64, hash.low64);
}

}  // namespace rdmad
