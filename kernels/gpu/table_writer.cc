#include "kernels/gpu/table_writer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/check.h"
#include "kernels/checksum.h"
#include "kernels/gpu/block.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace rdmad::gpu {
namespace {

static_assert(kBlockBytes == kChecksumBlockBytes && kRoundBytes == kChecksumPaddingBytes);
static_assert(kChunkBytes == kShardAlignmentBytes);
static_assert(sizeof(Fp8Entry) + (kMostGivenScales * sizeof(float)) <= kLeastTableRoomBytes);

Keys MakeKeys() {
  Keys keys = {.start = XXH3_INIT_ACC};
  const auto take = [](auto& words, size_t offset) {
    std::memcpy(words.data(), &XXH3_kSecret[offset], sizeof(words));
  };
  take(keys.stripes, 0);
  take(keys.scramble, sizeof(XXH3_kSecret) - kStripeBytes);
  take(keys.last_stripe, sizeof(XXH3_kSecret) - kStripeBytes - XXH_SECRET_LASTACC_START);
  take(keys.merge, XXH_SECRET_MERGEACCS_START);
  return keys;
}

Format FormatOf(DType dtype) {
  if (dtype == DType::kF32) return Format::kF32;
  return dtype == DType::kBF16 ? Format::kBF16 : Format::kF16;
}

Axis AxisOf(const CopyOp::Axis& axis) {
  return {static_cast<uint64_t>(axis.count), axis.source_stride_bytes, axis.target_stride_bytes};
}

Entry Describe(const CopyOp& op) {
  Entry entry = {.source = reinterpret_cast<uintptr_t>(op.source),
                 .target = reinterpret_cast<uintptr_t>(op.target),
                 .run_bytes = op.run_bytes,
                 .total_bytes = op.TotalBytes(),
                 .inner = op.axes.empty() ? Axis{} : AxisOf(op.axes.front()),
                 .axis_count = static_cast<uint8_t>(op.axes.size())};

  // The lowest set bit of `starts` is the alignment that all runs share.
  uint64_t starts = entry.source | entry.target | (op.axes.empty() ? 0 : op.run_bytes);
  for (const CopyOp::Axis& axis : op.axes) {
    starts |= static_cast<uint64_t>(axis.source_stride_bytes);
    starts |= static_cast<uint64_t>(axis.target_stride_bytes);
  }
  entry.by_chunks = starts % kChunkBytes == 0;
  entry.unit_bytes = 1U << std::countr_zero(starts | op.run_bytes | sizeof(uint64_t));
  if (op.cast) {
    entry.from = FormatOf(op.cast->from);
    entry.to = FormatOf(op.cast->to);
    entry.unit_bytes = DTypeBits(op.cast->to) / 8;
  }
  return entry;
}

size_t OuterAxisBytes(const CopyOp& op) {
  return (std::max<size_t>(op.axes.size(), 1) - 1) * sizeof(Axis);
}

size_t GivenScaleBytes(const Fp8Op& op) {
  const int64_t count = op.given_scales == nullptr ? 0 : op.BlockRows() * op.BlockColumns();
  RDMAD_CHECK(count <= kMostGivenScales);
  return count * sizeof(float);
}

uint64_t AddressOf(const std::byte* data) { return reinterpret_cast<uintptr_t>(data); }

Fp8Entry Describe(const Fp8Op& op) {
  return {.source = AddressOf(op.source),
          .rows = static_cast<uint64_t>(op.rows),
          .columns = static_cast<uint64_t>(op.columns),
          .row_stride_bytes = op.row_stride_bytes,
          .column_stride_bytes = op.column_stride_bytes,
          .target = AddressOf(op.target),
          .target_stride_bytes = static_cast<uint64_t>(op.target_stride_bytes),
          .scales = AddressOf(op.scales),
          .scales_stride_bytes = static_cast<uint64_t>(op.scales_stride_bytes),
          .scale = op.scale,
          .from = FormatOf(op.from)};
}

DeltaEntry Describe(const EncodeOp& op) {
  return {AddressOf(op.base), AddressOf(op.changed.data()), AddressOf(op.room.data()),
          static_cast<uint32_t>(op.changed.size()), static_cast<uint32_t>(op.room.size())};
}

DeltaEntry Describe(const PatchOp& op) {
  return {0, AddressOf(op.piece.data()), AddressOf(op.delta.data()),
          static_cast<uint32_t>(op.piece.size()), static_cast<uint32_t>(op.delta.size())};
}

template <typename Op>
WrittenTable WriteDeltaTable(Kernel kernel, absl::Span<const Op> ops, std::span<std::byte> room) {
  WrittenTable table = {.kernel = kernel};
  for (const Op& op : ops.subspan(0, room.size() / sizeof(DeltaEntry))) {
    const DeltaEntry entry = Describe(op);
    std::memcpy(&room[table.size_bytes], &entry, sizeof(entry));
    table.size_bytes += sizeof(entry);
    table.block_count = ++table.entry_count;
  }
  return table;
}

PhasedCopy Phased(const CopyOp& op) { return {&op}; }
PhasedCopy Phased(const PhasedCopy& copy) { return copy; }

template <typename Op>
WrittenTable WriteCopyTable(absl::Span<const Op> ops, std::span<std::byte> room) {
  WrittenTable table = {.size_bytes = sizeof(Keys)};
  for (const Op& given : ops) {
    const CopyOp& op = *Phased(given).op;
    if (table.size_bytes + sizeof(Entry) + OuterAxisBytes(op) > room.size()) break;
    table.size_bytes += sizeof(Entry) + OuterAxisBytes(op);
    ++table.entry_count;
  }

  const auto put = [room](size_t& offset, const auto& record) {
    std::memcpy(&room[offset], &record, sizeof(record));
    offset += sizeof(record);
  };
  size_t next_entry = 0;
  size_t next_axis = sizeof(Keys) + (table.entry_count * sizeof(Entry));
  put(next_entry, MakeKeys());
  for (const Op& given : ops.first(table.entry_count)) {
    const CopyOp& op = *Phased(given).op;
    Entry entry = Describe(op);
    entry.phase_bytes = Phased(given).phase_bytes;
    entry.first_block = table.block_count;
    entry.outer_axes = static_cast<uint32_t>(next_axis);
    put(next_entry, entry);
    for (size_t i = 1; i < op.axes.size(); ++i) put(next_axis, AxisOf(op.axes[i]));
    table.block_count += CeilDiv(entry.phase_bytes + entry.total_bytes, kBlockBytes);
  }
  return table;
}

}  // namespace

WrittenTable WriteTable(absl::Span<const CopyOp> ops, std::span<std::byte> room) {
  return WriteCopyTable(ops, room);
}

WrittenTable WriteTable(absl::Span<const PhasedCopy> ops, std::span<std::byte> room) {
  return WriteCopyTable(ops, room);
}

WrittenTable WriteTable(absl::Span<const Fp8Op> ops, std::span<std::byte> room) {
  WrittenTable table = {.kernel = Kernel::kFp8};
  for (const Fp8Op& op : ops) {
    if (table.size_bytes + sizeof(Fp8Entry) + GivenScaleBytes(op) > room.size()) break;
    table.size_bytes += sizeof(Fp8Entry) + GivenScaleBytes(op);
    ++table.entry_count;
  }

  size_t next_entry = 0;
  size_t next_scale = table.entry_count * sizeof(Fp8Entry);
  for (const Fp8Op& op : ops.first(table.entry_count)) {
    Fp8Entry entry = Describe(op);
    entry.first_block = table.block_count;
    if (op.given_scales != nullptr) {
      entry.given_scales = static_cast<uint32_t>(next_scale);
      const size_t row_bytes = op.BlockColumns() * sizeof(float);
      for (int64_t row = 0; row < op.BlockRows(); ++row, next_scale += row_bytes) {
        std::memcpy(&room[next_scale], op.given_scales + (row * op.blocks_stride), row_bytes);
      }
    }
    std::memcpy(&room[next_entry], &entry, sizeof(entry));
    next_entry += sizeof(entry);
    table.block_count += op.BlockRows() * op.BlockColumns();
  }
  return table;
}

WrittenTable WriteTable(absl::Span<const EncodeOp> ops, std::span<std::byte> room) {
  return WriteDeltaTable(Kernel::kEncode, ops, room);
}

WrittenTable WriteTable(absl::Span<const PatchOp> ops, std::span<std::byte> room) {
  return WriteDeltaTable(Kernel::kPatch, ops, room);
}

}  // namespace rdmad::gpu
