#include "kernels/copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "common/status.h"
#include "kernels/stream_rows.h"

namespace rdmad {
namespace {

// Large enough to hide the cost of scheduling a task, and small enough to keep the threads even.
constexpr uint64_t kTaskBytes = 2 * kMiB;

// Non-temporal stores pay off only if the whole copy would not stay in the cache anyway, and if its
// rows cover several whole cache lines.
constexpr uint64_t kStreamingTotalBytes = 16 * kMiB;
constexpr uint64_t kStreamingRunBytes = 512;

Dims StridesOf(const View& view) {
  return view.strides.empty() ? DenseStrides(view.box.extent) : ToDims(view.strides);
}

// Returns how many source bytes produce `target_size` bytes of the target.
uint64_t SourceSize(const CopyOp& op, uint64_t target_size) {
  return op.cast ? target_size * DTypeBits(op.cast->from) / DTypeBits(op.cast->to) : target_size;
}

// Merges each axis into the run, or into the axis inside it, where both sides are dense there.
void Coalesce(CopyOp& op) {
  decltype(op.axes) merged;
  for (const CopyOp::Axis& axis : op.axes) {
    const auto run = static_cast<int64_t>(op.run_bytes);
    const auto source_run = static_cast<int64_t>(SourceSize(op, op.run_bytes));
    CopyOp::Axis* inner = merged.empty() ? nullptr : &merged.back();
    if (inner == nullptr && axis.source_stride_bytes == source_run &&
        axis.target_stride_bytes == run) {
      op.run_bytes *= static_cast<uint64_t>(axis.count);
    } else if (inner != nullptr &&
               axis.source_stride_bytes == inner->source_stride_bytes * inner->count &&
               axis.target_stride_bytes == inner->target_stride_bytes * inner->count) {
      inner->count *= axis.count;
    } else {
      merged.push_back(axis);
    }
  }
  op.axes = std::move(merged);
}

void Split(const CopyOp& op, uint64_t max_bytes, std::vector<CopyOp>& parts) {
  const uint64_t total = op.TotalBytes();
  if (total <= max_bytes) {
    if (total > 0) parts.push_back(op);
    return;
  }
  if (op.axes.empty()) {
    for (uint64_t at = 0; at < total; at += max_bytes) {
      parts.push_back({op.source + SourceSize(op, at),
                       op.target + at,
                       std::min(max_bytes, total - at),
                       {},
                       op.cast});
    }
    return;
  }
  const CopyOp::Axis outer = op.axes.back();
  const auto step = std::max<int64_t>(1, static_cast<int64_t>(max_bytes / (total / outer.count)));
  for (int64_t at = 0; at < outer.count; at += step) {
    CopyOp part = op;
    part.source += at * outer.source_stride_bytes;
    part.target += at * outer.target_stride_bytes;
    part.axes.back().count = std::min(step, outer.count - at);
    if (part.axes.back().count == 1) part.axes.pop_back();
    Split(part, max_bytes, parts);
  }
}

// With a size known at compile time, each row is one load and one store.
template <size_t kSizeBytes>
void CopyElements(const Rows& rows) {
  for (int64_t i = 0; i < rows.count; ++i) {
    std::memcpy(rows.target + (i * rows.target_stride_bytes),
                rows.source + (i * rows.source_stride_bytes), kSizeBytes);
  }
}

void CopyRows(const Rows& rows, bool streaming) {
  if (streaming && rows.size_bytes >= kStreamingRunBytes) {
    StreamRows(rows);
  } else if (rows.size_bytes == 1) {
    CopyElements<1>(rows);
  } else if (rows.size_bytes == 2) {
    CopyElements<2>(rows);
  } else if (rows.size_bytes == 4) {
    CopyElements<4>(rows);
  } else if (rows.size_bytes == 8) {
    CopyElements<8>(rows);
  } else {
    for (int64_t i = 0; i < rows.count; ++i) {
      std::memcpy(rows.target + (i * rows.target_stride_bytes),
                  rows.source + (i * rows.source_stride_bytes), rows.size_bytes);
    }
  }
}

// Calls `visit(rows)` for bytes [begin, end) of the op, counted in the order of its runs.
template <typename Visit>
void ForEachRows(const CopyOp& op, uint64_t begin, uint64_t end, Visit visit) {
  while (begin < end) {
    const uint64_t skip = begin % op.run_bytes;
    Rows rows = {.source = op.source + SourceSize(op, skip),
                 .target = op.target + skip,
                 .size_bytes = std::min(op.run_bytes - skip, end - begin),
                 .count = 1};
    const auto run = static_cast<int64_t>(begin / op.run_bytes);
    int64_t outer = run;
    for (const CopyOp::Axis& axis : op.axes) {
      rows.source += outer % axis.count * axis.source_stride_bytes;
      rows.target += outer % axis.count * axis.target_stride_bytes;
      outer /= axis.count;
    }
    if (rows.size_bytes == op.run_bytes && !op.axes.empty()) {
      const CopyOp::Axis& axis = op.axes.front();
      const auto whole_runs = static_cast<int64_t>((end - begin) / op.run_bytes);
      rows.count = std::min(axis.count - (run % axis.count), whole_runs);
      rows.source_stride_bytes = axis.source_stride_bytes;
      rows.target_stride_bytes = axis.target_stride_bytes;
    }
    visit(rows);
    begin += rows.size_bytes * static_cast<uint64_t>(rows.count);
  }
}

void CopyRange(const CopyOp& op, uint64_t begin, uint64_t end, bool streaming) {
  if (op.cast) {
    const uint64_t element_bytes = DTypeBits(op.cast->to) / 8;
    // A range may cut an element. Give it to the range in which it ends.
    ForEachRows(op, begin - (begin % element_bytes), end - (end % element_bytes),
                [&](const Rows& rows) { CastRows(*op.cast, rows); });
  } else {
    ForEachRows(op, begin, end, [&](const Rows& rows) { CopyRows(rows, streaming); });
  }
}

}  // namespace

uint64_t CopyOp::TotalBytes() const {
  uint64_t total = run_bytes;
  for (const Axis& axis : axes) total *= static_cast<uint64_t>(axis.count);
  return total;
}

absl::StatusOr<CopyOp> PlanCopy(DType dtype, const Box& box, const View& source,
                                const View& target) {
  return PlanCopy(Cast{dtype, dtype}, box, source, target);
}

absl::StatusOr<CopyOp> PlanCopy(Cast dtypes, const Box& box, const View& source,
                                const View& target) {
  if (!source.box.Contains(box) || !target.box.Contains(box)) {
    return InvalidArgument("a copy reaches outside %s or %s", source.box.ToString(),
                           target.box.ToString());
  }
  if (box.Elements() == 0) return CopyOp{};

  // Everything is counted in bits until the end, so that packed types need no path of their own.
  const int64_t source_bits = DTypeBits(dtypes.from);
  const int64_t target_bits = DTypeBits(dtypes.to);
  const Dims source_strides = StridesOf(source);
  const Dims target_strides = StridesOf(target);
  CopyOp op = {.run_bytes = static_cast<uint64_t>(target_bits)};
  if (dtypes.from != dtypes.to) op.cast = dtypes;
  int64_t source_start = 0;
  int64_t target_start = 0;
  for (size_t d = 0; d < box.dimensions(); ++d) {
    source_start += (box.offset[d] - source.box.offset[d]) * source_strides[d] * source_bits;
    target_start += (box.offset[d] - target.box.offset[d]) * target_strides[d] * target_bits;
    if (box.extent[d] == 1) continue;
    op.axes.push_back(
        {box.extent[d], source_strides[d] * source_bits, target_strides[d] * target_bits});
  }
  std::ranges::sort(op.axes, {}, [](const CopyOp::Axis& axis) {
    return std::abs(axis.target_stride_bytes);  // Write in address order.
  });
  Coalesce(op);

  bool whole_bytes = true;
  const auto to_bytes = [&whole_bytes](auto bit_count) {
    whole_bytes = whole_bytes && bit_count % 8 == 0;
    return bit_count / 8;
  };
  op.source = source.data + to_bytes(source_start);
  op.target = target.data + to_bytes(target_start);
  op.run_bytes = to_bytes(op.run_bytes);
  for (CopyOp::Axis& axis : op.axes) {
    axis.source_stride_bytes = to_bytes(axis.source_stride_bytes);
    axis.target_stride_bytes = to_bytes(axis.target_stride_bytes);
  }
  if (!whole_bytes) {
    return InvalidArgument(
        "copying box %s would cut through a byte of packed %s; keep its rows dense and whole bytes",
        box.ToString(), DTypeName(dtypes.to));
  }
  return op;
}

std::vector<CopyOp> SplitCopy(const CopyOp& op, uint64_t max_bytes) {
  std::vector<CopyOp> parts;
  Split(op, max_bytes, parts);
  return parts;
}

std::pair<CopyOp, CopyOp> CopyThrough(const CopyOp& op, std::byte* dense) {
  CopyOp in = op;
  CopyOp out = op;
  out.source = in.target = dense;
  out.cast.reset();
  auto stride = static_cast<int64_t>(op.run_bytes);
  for (size_t i = 0; i < op.axes.size(); ++i) {
    out.axes[i].source_stride_bytes = in.axes[i].target_stride_bytes = stride;
    stride *= op.axes[i].count;
  }
  Coalesce(in);
  Coalesce(out);
  return {std::move(in), std::move(out)};
}

void RunCopy(const CopyOp& op) { CopyRange(op, 0, op.TotalBytes(), /*streaming=*/false); }

void VisitRows(const CopyOp& op, uint64_t begin, uint64_t end,
               absl::FunctionRef<void(const Rows&)> visit) {
  ForEachRows(op, begin, end, visit);
}

void CopyWindow(const CopyOp& op, uint64_t offset_bytes, std::span<std::byte> window) {
  ForEachRows(op, offset_bytes, offset_bytes + window.size(), [&](Rows rows) {
    rows.target = window.data() + (rows.target - op.target - offset_bytes);
    op.cast ? CastRows(*op.cast, rows) : CopyRows(rows, /*streaming=*/false);
  });
}

bool SidesAreEqual(const CopyOp& op) {
  bool equal = true;
  ForEachRows(op, 0, op.TotalBytes(), [&](const Rows& rows) {
    for (int64_t i = 0; equal && i < rows.count; ++i) {
      equal = std::memcmp(rows.target + (i * rows.target_stride_bytes),
                          rows.source + (i * rows.source_stride_bytes), rows.size_bytes) == 0;
    }
  });
  return equal;
}

void RunCopies(absl::Span<const CopyOp> ops, ThreadPool& pool) {
  std::vector<uint64_t> starts = {0};  // Each op's offset, if the ops are laid end to end.
  starts.reserve(ops.size() + 1);
  for (const CopyOp& op : ops) starts.push_back(starts.back() + op.TotalBytes());
  const uint64_t total = starts.back();

  pool.ParallelFor(CeilDiv(total, kTaskBytes), [&](size_t task) {
    const uint64_t begin = task * kTaskBytes;
    const uint64_t end = std::min(begin + kTaskBytes, total);
    auto i = static_cast<size_t>(std::ranges::upper_bound(starts, begin) - starts.begin() - 1);
    for (; starts[i] < end; ++i) {
      CopyRange(ops[i], std::max(begin, starts[i]) - starts[i],
                std::min(end, starts[i + 1]) - starts[i], total >= kStreamingTotalBytes);
    }
    FinishStreaming();
  });
}

}  // namespace rdmad
