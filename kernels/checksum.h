#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/numeric/int128.h"
#include "absl/strings/string_view.h"
#include "common/thread_pool.h"
#include "common/units.h"

namespace rdmad {

// Version 1 of the checksum: cut the bytes into 64 KiB blocks, pad the last with zeros to whole
// KiB, hash each with XXH3-64, and hash the little-endian list of those hashes with XXH3-64 seeded
// by the length. Blocks are independent, so any number of threads gives the same result, and the
// padding leaves a GPU only one of XXH3's cases.
inline constexpr uint32_t kChecksumVersion = 1;
inline constexpr uint64_t kChecksumBlockBytes = 64 * kKiB;
inline constexpr uint64_t kChecksumPaddingBytes = kKiB;

uint64_t Checksum(std::span<const std::byte> data);
uint64_t Checksum(std::span<const std::byte> data, ThreadPool& pool);

// The two steps, for bytes that pass by one block at a time.
uint64_t HashBlock(std::span<const std::byte> block);
uint64_t CombineBlockHashes(std::span<const uint64_t> hashes, uint64_t size_bytes);

// Names a description, such as a layout, by its content (XXH3-128).
using Fingerprint = absl::uint128;
Fingerprint FingerprintOf(absl::string_view text);

}  // namespace rdmad
