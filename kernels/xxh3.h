#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace rdmad {

// XXH3-64, compiled once for each instruction set. All builds give the same result.
using Xxh3Function = uint64_t (*)(const void* data, size_t size_bytes, uint64_t seed);

uint64_t Xxh3Baseline(const void* data, size_t size_bytes, uint64_t seed);
uint64_t Xxh3Avx2(const void* data, size_t size_bytes, uint64_t seed);
uint64_t Xxh3Avx512(const void* data, size_t size_bytes, uint64_t seed);

// The builds that this CPU can run, fastest first.
std::vector<Xxh3Function> SupportedXxh3Builds();

}  // namespace rdmad
