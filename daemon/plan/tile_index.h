#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "daemon/plan/tiling.h"

namespace rdmad::plan {

// How many elements two boxes share.
inline int64_t CommonElements(const Box& a, const Box& b) {
  int64_t elements = 1;
  for (size_t d = 0; d < a.dimensions() && elements > 0; ++d) {
    const int64_t extent = std::min(a.end(d), b.end(d)) - std::max(a.offset[d], b.offset[d]);
    elements *= std::max<int64_t>(extent, 0);
  }
  return elements;
}

// Limits the search work for one manifest or one plan. No index is fast for every way of cutting a
// tensor, and this budget stops the inputs that would take quadratic time.
class SearchBudget {
 public:
  void AddSearch() { steps_left_ += kStepsPerSearch; }
  void AddCopy() { steps_left_ += kStepsPerCopy; }  // Copies have a limit of their own.
  void Spend(size_t steps) { steps_left_ -= static_cast<int64_t>(steps); }

  // Returns INVALID_ARGUMENT once the budget has run out.
  absl::Status Check() const;

 private:
  // The budget is `kSteps + kStepsPerSearch * searches + kStepsPerCopy * copies`.
  static constexpr int64_t kSteps = int64_t{1} << 24U;
  static constexpr int64_t kStepsPerSearch = 256;
  static constexpr int64_t kStepsPerCopy = 16;

  int64_t steps_left_ = kSteps;
};

// A tree of bounding boxes, which finds the tiles that intersect a box without visiting the rest.
class TileIndex {
 public:
  // `tiles` must outlive this.
  explicit TileIndex(const Tiling& tiles);

  // Calls `visit(tile, elements)` for each tile that intersects `box`, with the number of elements
  // that they share. The order depends only on the tiles.
  template <typename Visit>
  absl::Status ForEachMeeting(const Box& box, SearchBudget& budget, Visit visit) const {
    budget.AddSearch();
    for (size_t i = 0; i < nodes_.size();) {
      const Node& node = nodes_[i];
      budget.Spend(1);
      const bool meets = CommonElements(node.bounds, box) > 0;
      if (meets && node.after == i + 1) {
        budget.Spend(node.end - node.first);
        for (size_t t = node.first; t < node.end; ++t) {
          const int64_t elements = CommonElements(tiles_[t]->box, box);
          if (elements > 0) visit(*tiles_[t], elements);
        }
      }
      i = meets ? i + 1 : node.after;
    }
    return budget.Check();
  }

 private:
  struct Node {
    Box bounds;  // Of tiles_[first, end).
    size_t first;
    size_t end;
    size_t after = 0;  // The next node that is not below this one.
  };

  void AddNodes(size_t first, size_t end);

  std::vector<const Tile*> tiles_;
  std::vector<Node> nodes_;  // Each is followed by its two halves, unless it is a leaf.
};

}  // namespace rdmad::plan
