#include "daemon/plan/remainder.h"

#include <utility>

namespace rdmad::plan {

void AddRemainder(Box box, const Box& hole, std::vector<Box>& out) {
  for (size_t d = 0; d < box.dimensions(); ++d) {
    for (const auto& [from, to] :
         {std::pair(box.offset[d], hole.offset[d]), std::pair(hole.end(d), box.end(d))}) {
      if (from == to) continue;
      Box& side = out.emplace_back(box);
      side.offset[d] = from;
      side.extent[d] = to - from;
    }
    box.offset[d] = hole.offset[d];
    box.extent[d] = hole.extent[d];
  }
}

}  // namespace rdmad::plan
