#include "client/python/native/shard_list.h"

#include <algorithm>
#include <array>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/box.h"
#include "kernels/cast.h"

namespace rdmad::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct Spelling {
  Code code;
  DType dtype;
  uint16_t lanes = 1;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {Code::Bfloat, DType::kBF16},
    {Code::Float, DType::kF32},
    {Code::Float, DType::kF16},
    {Code::Float, DType::kF64},
    {Code::Int, DType::kI8},
    {Code::Int, DType::kI16},
    {Code::Int, DType::kI32},
    {Code::Int, DType::kI64},
    {Code::UInt, DType::kU8},
    {Code::UInt, DType::kU16},
    {Code::UInt, DType::kU32},
    {Code::UInt, DType::kU64},
    {Code::Bool, DType::kBool},
    {Code::Complex, DType::kC64},
    {Code::Float8_E4M3FN, DType::kF8E4M3},
    {Code::Float8_E4M3FNUZ, DType::kF8E4M3Fnuz},
    {Code::Float8_E5M2, DType::kF8E5M2},
    {Code::Float8_E5M2FNUZ, DType::kF8E5M2Fnuz},
    {Code::Float8_E8M0FNU, DType::kF8E8M0},
    {Code::Float4_E2M1FN, DType::kF4, 2},
});

absl::StatusOr<DType> ReadDType(nb::dlpack::dtype given) {
  for (const auto& [code, dtype, lanes] : kSpellings) {
    if (Code{given.code} == code && given.bits == DTypeBits(dtype) && given.lanes == lanes)
      return dtype;
  }
  return InvalidArgument(
      "its dtype, of %d bits, is not one of safetensors'; convert it, or view it as integers",
      given.bits * given.lanes);
}

absl::StatusOr<nb::ndarray<nb::ro>> Import(nb::handle object, bool writable) {
  nb::ndarray<nb::ro> array;
  nb::ndarray<> target;
  if (writable && nb::try_cast(object, target, /*convert=*/false))
    return nb::ndarray<nb::ro>(target);
  if (object.is_none() || !nb::try_cast(object, array, /*convert=*/false)) {
    return InvalidArgument(
        "a %s gives no array of numbers in this machine's byte order, by DLPack or the buffer "
        "protocol; pass a tensor, or leave that name out",
        nb::inst_name(object).c_str());
  }
  if (writable) return InvalidArgument("it is read-only; pull into memory that can be written");
  return array;
}

// A view of a freed or shrunken storage exports without an error, so check it against its storage.
absl::Status CheckAllocation(const nb::ndarray<nb::ro>& array, uintptr_t start,
                             uint64_t size_bytes) {
  if (array.size() == 0) return absl::OkStatus();
  uint64_t last = 0;
  for (size_t d = 0; d < array.ndim(); ++d) last += (array.shape(d) - 1) * array.stride(d);
  const uint64_t element_bytes = array.dtype().bits * array.dtype().lanes / 8;
  const uint64_t end =
      reinterpret_cast<uintptr_t>(array.data()) - start + ((last + 1) * element_bytes);
  if (start != 0 && end <= size_bytes) return absl::OkStatus();
  return InvalidArgument(
      "its storage has been freed, or never had memory; take a fresh state_dict(), or wake the "
      "engine first");
}

// torch counts FP4 in pairs along the last dimension, and we count single elements.
absl::Status CountPairsSingly(Shard& shard) {
  if (shard.shape.empty() || (shard.strides.back() != 1 && shard.shape.back() > 1)) {
    return InvalidArgument("FP4 needs a last dimension that is dense; make it contiguous");
  }
  for (int64_t& stride : shard.strides) stride *= 2;
  shard.strides.back() = 1;
  for (std::vector<int64_t>* dims : {&shard.shape, &shard.global_shape, &shard.offset}) {
    if (!dims->empty())
      dims->back() = 2 * std::clamp<int64_t>(dims->back(), -1, kMaxTensorElements);
  }
  return absl::OkStatus();
}

bool SameView(const Shard& a, const Shard& b) {
  return a.data == b.data && a.dtype == b.dtype && a.cast_to == b.cast_to && a.shape == b.shape &&
         a.strides == b.strides && a.global_shape == b.global_shape && a.offset == b.offset &&
         a.per_rank == b.per_rank && a.fp8 == b.fp8;
}

}  // namespace

void ShardList::Add(nb::handle name, nb::handle array, Facts facts) {
  Shard shard = {.name = ToUtf8(name)};
  if (const absl::Status read = Read(array, std::move(facts), shard); !read.ok()) {
    Must(WithContext(read, "tensor " + Quote(shard.name)));
  }
  shards_.push_back(std::move(shard));
}

absl::Status ShardList::Read(nb::handle array, Facts facts, Shard& shard) {
  RDMAD_ASSIGN_OR_RETURN(nb::ndarray<nb::ro> imported, Import(array, writable_));
  if (imported.device_type() == nb::device::cuda::value) {
    shard.cuda_device = imported.device_id();
    shard.cuda_stream = reinterpret_cast<void*>(facts.stream);  // NOLINT(performance-no-int-to-ptr)
  } else if (imported.device_type() != nb::device::cpu::value &&
             imported.device_type() != nb::device::cuda_host::value) {
    return InvalidArgument(
        "it is in neither host memory nor a CUDA GPU's own; move it to one of those");
  }
  if (facts.allocation) {
    RDMAD_RETURN_IF_ERROR(
        CheckAllocation(imported, facts.allocation->first, facts.allocation->second));
  }
  RDMAD_ASSIGN_OR_RETURN(const DType exported, ReadDType(imported.dtype()));
  shard.dtype = facts.dtype.value_or(exported);
  shard.data = const_cast<void*>(imported.data());
  shard.shape.assign(imported.shape_ptr(), imported.shape_ptr() + imported.ndim());
  shard.strides.assign(imported.stride_ptr(), imported.stride_ptr() + imported.ndim());
  shard.global_shape = facts.global_shape.empty() ? shard.shape : std::move(facts.global_shape);
  shard.offset = std::move(facts.offset);
  if (shard.offset.empty()) shard.offset.resize(shard.shape.size());
  shard.per_rank = facts.per_rank;
  if (IsCastable(shard.dtype) && shard.shape.size() >= 2) shard.fp8 = facts.fp8;
  if (IsCastable(shard.dtype) && !shard.fp8) shard.cast_to = facts.cast_to.value_or(shard.dtype);
  if (shard.dtype == DType::kF4) RDMAD_RETURN_IF_ERROR(CountPairsSingly(shard));
  if (facts.declare_only) {
    std::ranges::fill(shard.shape, 0);
    std::ranges::fill(shard.offset, 0);
  }
  arrays_.push_back(std::move(imported));
  return absl::OkStatus();
}

std::map<std::string, std::string> ShardList::RemoveTies() {
  using Tensor = std::span<const Shard>;
  std::map<std::string, std::string> aliases;
  absl::flat_hash_map<const void*, absl::InlinedVector<Tensor, 1>> by_address;
  for (auto first = shards_.cbegin(); first != shards_.cend();) {
    const auto is_another = [&](const Shard& shard) { return shard.name != first->name; };
    const Tensor tensor(first, std::find_if(first, shards_.cend(), is_another));
    first += std::ssize(tensor);
    const auto held = std::ranges::find_if(tensor, HoldsBytes);
    if (held == tensor.end()) continue;
    auto& neighbours = by_address[held->data];
    const auto twin = std::ranges::find_if(
        neighbours, [&](Tensor other) { return std::ranges::equal(tensor, other, SameView); });
    if (twin == neighbours.end()) {
      neighbours.push_back(tensor);
    } else {
      aliases[held->name] = twin->front().name;
    }
  }
  std::erase_if(shards_, [&](const Shard& shard) { return aliases.contains(shard.name); });
  return aliases;
}

}  // namespace rdmad::python
