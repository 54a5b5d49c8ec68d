#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/box.h"

namespace rdmad {

// A hash of a box's values and their places in the whole tensor. The digests of disjoint boxes add
// up to that of their union, so two sides that cut a tensor differently can still compare it.
// DigestRequest in daemon.proto defines it. `dense` holds the box, row-major.
uint64_t DigestOf(DType dtype, DimsView shape, const Box& box, const std::byte* dense);

}  // namespace rdmad
