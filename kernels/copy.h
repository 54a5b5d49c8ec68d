#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/thread_pool.h"
#include "kernels/box.h"
#include "kernels/cast.h"
#include "kernels/rows.h"

namespace rdmad {

// Memory that holds one box of a global tensor.
struct View {
  std::byte* data;  // The box's first element.
  const Box& box;
  DimsView strides = {};  // In elements. Empty means dense and row-major.
};

// A strided copy reduced to its simplest form: runs of bytes, repeated along some axes.
struct CopyOp {
  struct Axis {
    int64_t count;
    int64_t source_stride_bytes;
    int64_t target_stride_bytes;
  };

  const std::byte* source = nullptr;
  std::byte* target = nullptr;

  // Measured in the target, which matters for a cast. So are all sizes here.
  uint64_t run_bytes = 0;

  absl::InlinedVector<Axis, 2> axes;  // Innermost first.
  std::optional<Cast> cast;

  uint64_t TotalBytes() const;
};

// Describes the copy of `box`, which both views must hold. Touches no memory, so a caller can
// learn that every copy is possible before it starts the first (WHOLE).
absl::StatusOr<CopyOp> PlanCopy(DType dtype, const Box& box, const View& source,
                                const View& target);

// Like PlanCopy above, for views whose dtypes may differ. If they do, both must be castable.
absl::StatusOr<CopyOp> PlanCopy(Cast dtypes, const Box& box, const View& source,
                                const View& target);

// Cuts a copy into non-empty copies of at most `max_bytes`, which must be a multiple of 16.
std::vector<CopyOp> SplitCopy(const CopyOp& op, uint64_t max_bytes);

// Splits a copy in two: from the source to `dense`, with any cast, and from `dense` to the target.
// `dense` needs room for op.TotalBytes().
std::pair<CopyOp, CopyOp> CopyThrough(const CopyOp& op, std::byte* dense);

// Copies on the calling thread and through the cache, for bytes that will be read again soon.
void RunCopy(const CopyOp& op);

// Visits the rows that make up bytes [begin, end) of the op, counted in the order of its runs.
void VisitRows(const CopyOp& op, uint64_t begin, uint64_t end,
               absl::FunctionRef<void(const Rows&)> visit);

// Fills `window` with the bytes that `op` would write from `offset_bytes` on. The op's target must
// be dense, and `offset_bytes` must be the start of an element.
void CopyWindow(const CopyOp& op, uint64_t offset_bytes, std::span<std::byte> window);

// Returns whether the op's source and target already hold equal bytes. The op must not cast.
bool SidesAreEqual(const CopyOp& op);

// Copies on the pool and the calling thread, in tasks of equal size however the ops are sized. A
// total too large for the cache uses non-temporal stores. Targets must overlap neither sources nor
// each other.
void RunCopies(absl::Span<const CopyOp> ops, ThreadPool& pool);

}  // namespace rdmad
