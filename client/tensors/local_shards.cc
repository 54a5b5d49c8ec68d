#include "client/tensors/local_shards.h"

#include <utility>

#include "client/tensors/fp8_shards.h"
#include "common/status.h"
#include "common/text.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::tensors {
namespace {

// Validates `strides` and stores them in `shard`. Leaves `shard.strides` empty if they are dense.
absl::Status TakeStrides(const std::vector<int64_t>& strides, LocalShard& shard) {
  if (strides.empty()) return absl::OkStatus();
  const Dims& shape = shard.box.extent;
  if (strides.size() != shape.size()) {
    return InvalidArgument("it has %d strides for %d dimensions; give one for each, or none",
                           strides.size(), shape.size());
  }
  const Dims dense = DenseStrides(shape);
  Dims kept = dense;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] <= 1) continue;  // Frameworks give such a dimension an arbitrary stride.
    if (strides[d] > kMaxTensorElements / shape[d] || strides[d] < -kMaxTensorElements / shape[d]) {
      return InvalidArgument("its strides %s overflow; give them in elements",
                             FormatShape(strides));
    }
    kept[d] = strides[d];
  }
  if (kept != dense && shard.box.Elements() > 0) shard.strides = std::move(kept);
  return absl::OkStatus();
}

absl::Status Check(const Shard& given, LocalShard& shard) {
  if (given.dtype > DType::kF4) return InvalidArgument("its dtype is not a DType");
  if (given.cast_to && *given.cast_to != given.dtype) {
    if (!IsCastable(given.dtype) || !IsCastable(*given.cast_to)) {
      return InvalidArgument("it cannot be cast; casts are among F32, BF16 and F16");
    }
    shard.cast_from = std::exchange(shard.dtype, *given.cast_to);
  }
  if (given.fp8) RDMAD_RETURN_IF_ERROR(MarkFp8(*given.fp8, shard));
  RDMAD_RETURN_IF_ERROR(CheckShape(shard.dtype, shard.global_shape));
  RDMAD_RETURN_IF_ERROR(CheckBox(shard.dtype, shard.global_shape, shard.box));
  if (shard.data == nullptr && shard.box.Elements() > 0) {
    return InvalidArgument("its data pointer is null; pass memory that holds its elements");
  }
  if (given.cuda_device && shard.box.Elements() > 0) {
    shard.place = {.on_host = false, .stream = given.cuda_stream};
    RDMAD_ASSIGN_OR_RETURN(shard.place.gpu, OpenGpu(*given.cuda_device));
  }
  return TakeStrides(given.strides, shard);
}

absl::Status CheckEnds(const LocalShard& shard) {
  const Dims strides = shard.strides.empty() ? DenseStrides(shard.box.extent) : shard.strides;
  const int64_t bits = DTypeBits(shard.cast_from.value_or(shard.dtype));
  int64_t first = 0;
  int64_t last = 0;
  for (size_t d = 0; d < strides.size(); ++d) {
    (strides[d] < 0 ? first : last) += (shard.box.extent[d] - 1) * strides[d] * bits;
  }
  if (reinterpret_cast<uintptr_t>(shard.data) % (shard.cast_from ? bits / 8 : 1) != 0) {
    return InvalidArgument("its elements are not aligned, which a GPU needs in order to cast them");
  }
  const GpuContext& context = shard.place.gpu->context();
  RDMAD_RETURN_IF_ERROR(context.CheckAddress(shard.data + (first / 8)));
  return context.CheckAddress(shard.data + ((last + bits - 1) / 8));
}

}  // namespace

bool LocalShard::SameBoxAs(const LocalShard& other) const {
  return dtype == other.dtype && global_shape == other.global_shape && box == other.box &&
         per_rank == other.per_rank && fp8 == other.fp8;
}

absl::StatusOr<CopyOp> LocalShard::PlanCopyTo(std::byte* dense, const Box& part) const {
  if (AwaitsFp8()) return Blame(InvalidArgument("only a push can quantise; leave fp8 unset"));
  absl::StatusOr<CopyOp> op =
      PlanCopy(Cast{cast_from.value_or(dtype), dtype}, part, view(), {dense, part});
  if (!op.ok()) return Blame(op.status());
  return op;
}

LocalShard LocalShard::Part(const Box& part) const {
  LocalShard inner = *this;
  inner.box = part;
  if (strides.empty()) inner.strides = DenseStrides(box.extent);
  const int64_t element_bytes = DTypeBits(cast_from.value_or(dtype)) / 8;
  for (size_t d = 0; d < box.dimensions(); ++d) {
    inner.data += (part.offset[d] - box.offset[d]) * inner.strides[d] * element_bytes;
  }
  return inner;
}

void LocalShard::MoveTo(std::byte* dense, const Place& where) {
  data = dense;
  place = where;
  strides.clear();
  cast_from.reset();
}

absl::Status LocalShard::Blame(const absl::Status& status) const {
  return status.ok() ? status : WithContext(status, "tensor " + Quote(name));
}

absl::Status CheckUtf8(absl::string_view what, absl::string_view text) {
  if (IsUtf8(text)) return absl::OkStatus();
  return InvalidArgument("%s %s is not UTF-8; encode it so", what, Quote(text));
}

absl::StatusOr<std::vector<LocalShard>> CheckShards(absl::Span<const Shard> shards) {
  std::vector<LocalShard> checked;
  checked.reserve(shards.size());
  for (const Shard& given : shards) {
    RDMAD_RETURN_IF_ERROR(CheckUtf8("tensor name", given.name));
    LocalShard& shard = checked.emplace_back(LocalShard{
        .name = given.name,
        .dtype = given.dtype,
        .data = static_cast<std::byte*>(given.data),
        .global_shape = ToDims(given.global_shape.empty() ? given.shape : given.global_shape),
        .box = Box::Whole(given.shape),
        .per_rank = given.per_rank});
    if (!given.offset.empty()) shard.box.offset = ToDims(given.offset);
    RDMAD_RETURN_IF_ERROR(shard.Blame(Check(given, shard)));
    if (std::optional<LocalShard> scales = ScalesOf(shard)) checked.push_back(*std::move(scales));
  }
  return checked;
}

absl::Status CheckDestinations(absl::Span<const LocalShard> shards) {
  for (const LocalShard& shard : shards) {
    if (shard.fp8) return shard.Blame(InvalidArgument("only a push can quantise; do it there"));
    if (shard.cast_from) return shard.Blame(InvalidArgument("only a push can cast; cast it there"));
  }
  return absl::OkStatus();
}

absl::Status CheckGpuMemory(absl::Span<const LocalShard> shards) {
  Place checked;
  for (const LocalShard& shard : shards) {
    if (shard.place.on_host || shard.size_bytes() == 0) continue;
    RDMAD_RETURN_IF_ERROR(shard.Blame(CheckEnds(shard)));
    if (std::exchange(checked, shard.place) == shard.place) continue;
    RDMAD_RETURN_IF_ERROR(shard.Blame(checked.gpu->context().CheckStream(checked.stream)));
  }
  return absl::OkStatus();
}

void DescribeGpu(const Gpu& gpu, v1::GpuState& state) {
  if (const auto free_bytes = gpu.context().FreeBytes(); free_bytes.ok()) {
    state.set_free_bytes(*free_bytes);
  }
  if (gpu.info().numa_node >= 0) state.set_numa_node(gpu.info().numa_node);
}

Home ChooseHome(absl::Span<const LocalShard> shards) {
  BytesByGpu counts;
  CountBytes(shards, counts);
  return ChooseHome(std::move(counts));
}

void CountBytes(absl::Span<const LocalShard> shards, BytesByGpu& counts) {
  for (const LocalShard& shard : shards) {
    counts[shard.place.on_host ? nullptr : shard.place.gpu] += shard.size_bytes();
  }
}

Home ChooseHome(BytesByGpu counts) {
  const uint64_t host_bytes = counts[nullptr];
  counts.erase(nullptr);
  if (counts.size() > 1) {
    return {.host_staging = absl::StrFormat(
                "the tensors are on %d GPUs. Make one call for each GPU's, as ranks do.",
                counts.size())};
  }
  const bool mostly_on_gpu = !counts.empty() && counts.begin()->second >= host_bytes;
  return {.gpu = mostly_on_gpu ? counts.begin()->first : nullptr};
}

std::string SerialiseLayout(absl::Span<const LocalShard> shards) {
  google::protobuf::Arena arena;  // A layout is very many small objects.
  v1::Layout& layout = *v1::Layout::default_instance().New(&arena);
  for (const LocalShard& shard : shards) {
    v1::Shard& entry = *layout.add_shards();
    v1::Tensor& tensor = *entry.mutable_tensor();
    tensor.set_name(shard.name);
    tensor.set_dtype(std::string(DTypeName(shard.dtype)));
    tensor.mutable_shape()->Add(shard.global_shape.begin(), shard.global_shape.end());
    WriteBox(shard.box, *entry.mutable_box());
    entry.set_per_rank(shard.per_rank);
  }
  return layout.SerializeAsString();
}

}  // namespace rdmad::tensors
