#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/numeric/int128.h"
#include "absl/strings/string_view.h"
#include "common/thread_pool.h"
#include "common/units.h"

namespace rdmad {

// Version 1 of the checksum: cut the bytes into 64 KiB blocks, hash each with XXH3-64, and hash
// the little-endian list of those hashes with XXH3-64 seeded by the length. Blocks are
// independent, so any number of threads gives the same result.
inline constexpr uint32_t kChecksumVersion = 1;
inline constexpr uint64_t kChecksumBlockBytes = 64 * kKiB;

uint64_t Checksum(std::span<const std::byte> data);
uint64_t Checksum(std::span<const std::byte> data, ThreadPool& pool);

// Names a description, such as a layout, by its content (XXH3-128).
using Fingerprint = absl::uint128;
Fingerprint FingerprintOf(absl::string_view text);

}  // namespace rdmad
