#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/numeric/int128.h"
#include "absl/strings/string_view.h"
#include "common/thread_pool.h"
#include "common/units.h"

namespace rdmad {

// Version 1 of the checksum:
//
//   1. Cut the bytes into 64 KiB blocks, and pad the last with zeros to a multiple of 1 KiB.
//   2. Hash each block with XXH3-64.
//   3. Hash the little-endian list of those hashes with XXH3-64, seeded by the unpadded length.
//
// Blocks are independent, so any number of threads gives the same result. The padding means that
// the GPU kernel needs only XXH3's long-input case.
inline constexpr uint32_t kChecksumVersion = 1;
inline constexpr uint64_t kChecksumBlockBytes = 64 * kKiB;
inline constexpr uint64_t kChecksumPaddingBytes = kKiB;

uint64_t Checksum(std::span<const std::byte> data);
uint64_t Checksum(std::span<const std::byte> data, ThreadPool& pool);

// Checksum in two steps, for bytes that arrive one block at a time.
uint64_t HashBlock(std::span<const std::byte> block);
uint64_t CombineBlockHashes(std::span<const uint64_t> hashes, uint64_t size_bytes);

// Identifies a document, such as a layout, by its content (XXH3-128).
using Fingerprint = absl::uint128;
Fingerprint FingerprintOf(absl::string_view text);

}  // namespace rdmad
