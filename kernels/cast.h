#pragma once

#include "kernels/rows.h"
#include "rdmad/dtype.h"

namespace rdmad {

struct Cast {
  DType from;
  DType to;
};

inline bool IsCastable(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16;
}

// Copies and converts, with the widest vectors that this CPU has. Both types must be castable.
void CastRows(Cast cast, const Rows& rows);

}  // namespace rdmad
