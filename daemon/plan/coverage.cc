#include "daemon/plan/coverage.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "daemon/plan/remainder.h"

namespace rdmad::plan {
namespace {

// Adds `box`, merged with a box that ends where it starts in dimension 0, if there is one. A reader
// of columns takes a few rows at a time, and would otherwise leave one box for each step.
void AddJoining(const Box& box, std::vector<Box>& boxes) {
  const auto continues = [&](const Box& before) {
    return box.dimensions() > 0 && before.end(0) == box.offset[0] &&
           DimsView(before.offset).subspan(1) == DimsView(box.offset).subspan(1) &&
           DimsView(before.extent).subspan(1) == DimsView(box.extent).subspan(1);
  };
  if (const auto before = std::ranges::find_if(boxes, continues); before != boxes.end()) {
    before->extent[0] += box.extent[0];
  } else {
    boxes.push_back(box);
  }
}

}  // namespace

Coverage::Coverage(const PartIndex& part) {
  absl::flat_hash_map<Box, uint32_t> first_states;
  for (const PartLayout::Shard& shard : part.layout->shards) {
    const Box held = shard.BoxFor(part.rank);
    const auto [first, is_new] = first_states.try_emplace(held, states_.size());
    if (is_new) states_.emplace_back(held.Elements() > 0 ? 1 : 0, held);
    state_of_.push_back(first->second);
  }
}

const Coverage::Step& Coverage::Cover(uint32_t shard, const Box& box) {
  uint32_t& state = state_of_[shard];
  if (last_ == nullptr || last_->first.first != state || last_->first.second != box) {
    const auto [known, is_new] = steps_.try_emplace({state, box});
    if (is_new) known->second = Take(state, box);
    last_ = &*known;
  }
  state = last_->second.next_state;
  return last_->second;
}

Coverage::Step Coverage::Take(uint32_t state, const Box& box) {
  Step step = {.next_state = static_cast<uint32_t>(states_.size())};
  std::vector<Box> uncovered;
  std::vector<Box> sides;
  for (const Box& before : states_[state]) {
    if (const std::optional<Box> common = Intersect(before, box)) {
      AddRemainder(before, *common, sides);
      step.elements += step.covered.emplace_back(*common).Elements();
    } else {
      uncovered.push_back(before);
    }
  }
  for (const Box& side : sides) AddJoining(side, uncovered);
  boxes_made_ += 1 + step.covered.size() + uncovered.size();
  states_.push_back(std::move(uncovered));
  return step;
}

}  // namespace rdmad::plan
