#pragma once

#include "kernels/fp8.h"

namespace rdmad {

// A strip is read twice, and should be in the cache the second time.
inline constexpr int64_t kFp8StripColumns = 16 * kFp8BlockSide;

// Runs an op of one row of blocks, with dense rows of at most that length, with the widest vectors
// that this CPU has. Returns its largest magnitude.
uint32_t QuantiseStrip(const Fp8Op& strip);

}  // namespace rdmad
