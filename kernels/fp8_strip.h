#pragma once

#include "kernels/fp8.h"

namespace rdmad {

// A strip is one row of blocks. It is read twice, so it should be narrow enough to stay in cache.
inline constexpr int64_t kFp8StripColumns = 16 * kFp8BlockSide;

// Quantises one strip, whose rows must be dense and at most kFp8StripColumns long, with the widest
// vectors that this CPU has. Returns its largest magnitude.
uint32_t QuantiseStrip(const Fp8Op& strip);

}  // namespace rdmad
