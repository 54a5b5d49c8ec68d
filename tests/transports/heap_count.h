#pragma once

#include <cstdint>

namespace rdmad::test {

// How often any thread has called malloc or one of its kin, and so also operator new. Linking to
// this replaces those functions, which a sanitizer does not allow.
uint64_t CountAllocations();

}  // namespace rdmad::test
