#pragma once

#include <cstdint>

namespace rdmad {

// Bits from the kernel's generator, fit for keys that must not be guessed.
uint64_t SecureRandom();

}  // namespace rdmad
