#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/copy.h"
#include "kernels/fp8.h"
#include "kernels/gpu/delta_ops.h"
#include "kernels/gpu/table.h"

namespace rdmad::gpu {

struct WrittenTable {
  uint32_t entry_count = 0;
  uint64_t block_count = 0;
  uint64_t size_bytes = 0;
  Kernel kernel = Kernel::kCopy;
};

// A copy whose first block is short by `phase_bytes`, as if its target began that far into a block.
struct PhasedCopy {
  const CopyOp* op = nullptr;
  uint16_t phase_bytes = 0;
};

inline constexpr uint64_t kLeastTableRoomBytes = 4096;

// Writes a table for as many of `ops` as fit in `room`. kLeastTableRoomBytes always fits one op.
WrittenTable WriteTable(absl::Span<const CopyOp> ops, std::span<std::byte> room);
WrittenTable WriteTable(absl::Span<const PhasedCopy> ops, std::span<std::byte> room);
WrittenTable WriteTable(absl::Span<const Fp8Op> ops, std::span<std::byte> room);
WrittenTable WriteTable(absl::Span<const EncodeOp> ops, std::span<std::byte> room);
WrittenTable WriteTable(absl::Span<const PatchOp> ops, std::span<std::byte> room);

}  // namespace rdmad::gpu
