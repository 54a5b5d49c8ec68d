#include "kernels/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "common/status.h"

namespace rdmad {
namespace {

// A step takes tens of nanoseconds, so this limits the search to about a second.
constexpr int64_t kSearchSteps = int64_t{1} << 24U;
constexpr int64_t kSearchStepsPerView = 64;

// Higher bits are at most a pointer tag. Masking them off keeps every sum here from overflowing.
constexpr uintptr_t kAddressMask = (uintptr_t{1} << 56U) - 1;

// Returns the distance from the first byte to past the last. With a `period`, strides are taken
// modulo `period`.
int64_t SpanOf(const Footprint& footprint, int64_t period = 0) {
  int64_t span = footprint.run_bytes;
  for (const auto& [count, stride] : footprint.axes) {
    span += (count - 1) * (period == 0 ? stride : stride % period);
  }
  return span;
}

// The set of all sums `n[0] * stride[0] + n[1] * stride[1] + ...`.
class StrideSums {
 public:
  // Each axis contributes its stride, with `0 <= n < count`.
  explicit StrideSums(absl::Span<Footprint::Axis> axes) {
    std::ranges::sort(axes, {}, &Footprint::Axis::stride_bytes);
    for (const auto& [count, stride] : axes) {
      if (count > 1 && stride > 0) Add(stride, count - 1);
    }
  }

  // Returns whether any sum lies in [low, high]. Also returns true once `steps_left` runs out.
  bool AnyIn(int64_t low, int64_t high, int64_t& steps_left) const {
    return AnyIn(terms_.size(), low, high, steps_left);
  }

 private:
  struct Term {
    int64_t stride;
    int64_t most;     // The largest multiplier of `stride`.
    int64_t reach;    // The largest sum of this term and those before it.
    int64_t divisor;  // The GCD of this stride and those before it.
  };

  void Add(int64_t stride, int64_t most) {
    if (terms_.empty()) return terms_.push_back({stride, most, stride * most, stride});
    Term& last = terms_.back();
    const int64_t reach = last.reach + (stride * most);
    // If the last term's multiples fill the gaps between this term's, merge the two.
    if (stride % last.stride == 0 && stride / last.stride <= last.most + 1) {
      last.most += stride / last.stride * most;
      last.reach = reach;
    } else {
      terms_.push_back({stride, most, reach, std::gcd(last.divisor, stride)});
    }
  }

  bool AnyIn(size_t terms, int64_t low, int64_t high, int64_t& steps_left) const {
    if (--steps_left < 0) return true;
    if (high < 0) return false;
    if (low <= 0) return true;
    if (terms == 0) return false;
    const Term& term = terms_[terms - 1];
    if (high - (high % term.divisor) < low) return false;
    const int64_t lacking = std::max<int64_t>(0, low - (terms > 1 ? terms_[terms - 2].reach : 0));
    const int64_t last = std::min(term.most, high / term.stride);
    for (int64_t n = (lacking + term.stride - 1) / term.stride; n <= last; ++n) {
      const int64_t taken = n * term.stride;
      if (AnyIn(terms - 1, low - taken, high - taken, steps_left)) return true;
    }
    return false;
  }

  absl::InlinedVector<Term, 4> terms_;  // By stride, smallest first.
};

class OverlapSearch {
 public:
  explicit OverlapSearch(absl::Span<const Footprint> footprints)
      : footprints_(footprints),
        steps_left_(kSearchSteps + (kSearchStepsPerView * std::ssize(footprints))) {}

  std::optional<Overlap> Run() && {
    Group all(footprints_.size());
    std::iota(all.begin(), all.end(), 0);
    for (const size_t i : all) {
      if (MeetsItself(footprints_[i])) return Found(i, i);
    }
    if (!Split(all, 0) && all.size() > 1) groups_.push_back(std::move(all));
    while (!groups_.empty()) {
      const Group group = std::move(groups_.back());
      groups_.pop_back();
      if (group.size() > 2 && SplitSomehow(group)) continue;
      if (const std::optional<Overlap> found = ComparePairs(group)) return found;
    }
    return std::nullopt;
  }

 private:
  using Group = std::vector<size_t>;  // Views that may overlap each other, but no others.

  struct Range {
    int64_t begin;
    int64_t end;
    size_t view;
  };

  Overlap Found(size_t a, size_t b) const {
    return {std::min(a, b), std::max(a, b), steps_left_ >= 0};
  }

  // Returns whether two views overlap. Counting b's axes backwards from its last run makes the
  // distance between any two runs a sum of strides.
  bool Meet(const Footprint& a, const Footprint& b) {
    absl::InlinedVector<Footprint::Axis, 6> axes(a.axes.begin(), a.axes.end());
    axes.insert(axes.end(), b.axes.begin(), b.axes.end());
    steps_left_ -= std::ssize(axes);
    const int64_t to_last_run = b.start + SpanOf(b) - b.run_bytes - a.start;
    return StrideSums(absl::MakeSpan(axes))
        .AnyIn(to_last_run - a.run_bytes + 1, to_last_run + b.run_bytes - 1, steps_left_);
  }

  // Along each axis, it is enough to compare the first slice with the others.
  bool MeetsItself(const Footprint& whole) {
    Footprint slice = {whole.start, whole.run_bytes};
    for (const Footprint::Axis& axis : whole.axes) {
      if (axis.stride_bytes < SpanOf(slice)) {
        Footprint others = slice;
        others.start += axis.stride_bytes;
        others.axes.push_back({axis.count - 1, axis.stride_bytes});
        if (Meet(slice, others)) return true;
      }
      slice.axes.push_back(axis);
    }
    return false;
  }

  std::vector<Range> SortRanges(const Group& group, int64_t period) {
    steps_left_ -= std::ssize(group);
    std::vector<Range> ranges;
    ranges.reserve(group.size());
    for (const size_t i : group) {
      const int64_t start = footprints_[i].start;
      const int64_t begin = period == 0 ? start : ((start % period) + period) % period;
      ranges.push_back({begin, begin + SpanOf(footprints_[i], period), i});
    }
    std::ranges::sort(ranges, {}, &Range::begin);
    return ranges;
  }

  // Views cannot overlap if their address ranges are disjoint, or are disjoint modulo `period`. For
  // example, a matrix's row stride separates its column slices. If that divides the group, queues
  // the parts and returns true.
  bool Split(const Group& group, int64_t period) {
    const std::vector<Range> ranges = SortRanges(group, period);
    // A range that passes the period wraps around to zero.
    int64_t end = INT64_MIN;
    for (size_t i = 0; period > 0 && i < ranges.size(); ++i) {
      end = std::max(end, ranges[i].end - period);
    }
    std::vector<size_t> cuts;  // Where each part starts. The last part wraps around.
    for (size_t i = 0; i < ranges.size(); ++i) {
      if (ranges[i].begin >= end) cuts.push_back(i);
      end = std::max(end, ranges[i].end);
    }
    if (cuts.size() < 2) return false;
    cuts.push_back(cuts.front() + ranges.size());
    for (size_t part = 1; part < cuts.size(); ++part) {
      if (cuts[part] - cuts[part - 1] == 1) continue;
      Group& views = groups_.emplace_back();
      for (size_t i = cuts[part - 1]; i < cuts[part]; ++i) {
        views.push_back(ranges[i % ranges.size()].view);
      }
    }
    return true;
  }

  bool SplitSomehow(const Group& group) {
    std::set<int64_t> periods = {0};
    for (const size_t i : group) {
      for (const Footprint::Axis& axis : footprints_[i].axes) periods.insert(axis.stride_bytes);
    }
    return std::ranges::any_of(
        periods, [&](int64_t period) { return steps_left_ >= 0 && Split(group, period); });
  }

  std::optional<Overlap> ComparePairs(const Group& group) {
    const std::vector<Range> ranges = SortRanges(group, 0);
    for (auto a = ranges.begin(); a != ranges.end(); ++a) {
      for (auto b = a + 1; b != ranges.end() && b->begin < a->end; ++b) {
        if (Meet(footprints_[a->view], footprints_[b->view])) return Found(a->view, b->view);
      }
    }
    return std::nullopt;
  }

  const absl::Span<const Footprint> footprints_;
  int64_t steps_left_;
  std::vector<Group> groups_;  // Yet to be searched.
};

}  // namespace

absl::StatusOr<Footprint> Footprint::Of(DType dtype, const View& view) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data) & kAddressMask);
  if (view.strides.empty()) {
    return Footprint{address, static_cast<int64_t>(ByteCount(dtype, view.box))};
  }
  RDMAD_ASSIGN_OR_RETURN(const CopyOp op, PlanCopy(dtype, view.box, view, view));
  Footprint footprint = {address, static_cast<int64_t>(op.run_bytes)};
  for (const CopyOp::Axis& axis : op.axes) {
    const int64_t stride = std::abs(axis.target_stride_bytes);
    if (axis.target_stride_bytes < 0) footprint.start -= (axis.count - 1) * stride;
    if (footprint.axes.empty() && stride == footprint.run_bytes) {
      footprint.run_bytes *= axis.count;
    } else {
      footprint.axes.push_back({axis.count, stride});
    }
  }
  return footprint;
}

std::optional<Overlap> FindOverlap(absl::Span<const Footprint> footprints) {
  return OverlapSearch(footprints).Run();
}

}  // namespace rdmad
