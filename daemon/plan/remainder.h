#pragma once

#include <vector>

#include "kernels/box.h"

namespace rdmad::plan {

// Adds boxes that together are `box` less `hole`, which lies within it.
void AddRemainder(Box box, const Box& hole, std::vector<Box>& out);

}  // namespace rdmad::plan
