#pragma once

#include <vector>

#include "kernels/box.h"

namespace rdmad::plan {

// Appends disjoint boxes that cover `box` minus `hole`. `hole` must lie within `box`.
void AddRemainder(Box box, const Box& hole, std::vector<Box>& out);

}  // namespace rdmad::plan
