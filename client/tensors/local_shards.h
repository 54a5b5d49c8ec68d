#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/tensors/place.h"
#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::tensors {

// A caller's shard, validated, with its defaults filled in.
struct LocalShard {
  std::string name;
  DType dtype = DType::kU8;  // As the version holds it.
  std::byte* data = nullptr;
  Dims global_shape;
  Box box;
  Dims strides;  // Empty if dense.
  bool per_rank = false;
  std::optional<DType> cast_from;  // What `data` holds, if not `dtype`.
  Place place;
  std::optional<Fp8Scale> fp8;  // Set for a weight that is quantised, and for its scales after it.

  bool IsScales() const { return fp8 && dtype == DType::kF32; }
  bool AwaitsFp8() const { return fp8 && cast_from; }  // Then a Quantiser makes it, not a copy.
  View view() const { return {data, box, strides}; }
  uint64_t size_bytes() const { return ByteCount(dtype, box); }

  // Whether a layout lists the two alike: but for their names, or with them.
  bool SameBoxAs(const LocalShard& other) const;
  bool SameEntryAs(const LocalShard& other) const { return name == other.name && SameBoxAs(other); }

  // Both are for dense memory of size_bytes().
  absl::StatusOr<CopyOp> PlanCopyTo(std::byte* dense) const { return PlanCopyTo(dense, box); }
  void MoveTo(std::byte* dense, const Place& where = {});

  // For only `part` of its box.
  absl::StatusOr<CopyOp> PlanCopyTo(std::byte* dense, const Box& part) const;

  // The same memory, for a box within its own. Its elements must be whole bytes.
  LocalShard Part(const Box& part) const;

  // Puts "tensor 'name': " before an error.
  absl::Status Blame(const absl::Status& status) const;
};

// A shard that is to be quantised gives two.
absl::StatusOr<std::vector<LocalShard>> CheckShards(absl::Span<const Shard> shards);

// What more must hold of shards that will be written.
absl::Status CheckDestinations(absl::Span<const LocalShard> shards);

// Finds GPU memory that is no longer there, and streams that cannot run work, before a kernel does.
absl::Status CheckGpuMemory(absl::Span<const LocalShard> shards);

void DescribeGpu(const Gpu& gpu, v1::GpuState& state);

// Where the segments for some shards should be.
struct Home {
  Gpu* gpu = nullptr;
  std::string host_staging;  // Why it is the host, though the shards are mostly on GPUs.

  std::string uuid() const { return gpu == nullptr ? "" : gpu->info().uuid; }

  // Gives a request its `gpu_state`, if there is a GPU.
  template <typename Request>
  void TellOfGpu(Request& request) const {
    if (gpu != nullptr) DescribeGpu(*gpu, *request.mutable_gpu_state());
  }
};

// The GPU that has most of their bytes, unless others have some too.
Home ChooseHome(absl::Span<const LocalShard> shards);

// The same in two steps, for shards that come one at a time.
using BytesByGpu = std::map<Gpu*, uint64_t>;  // Null is the host.
void CountBytes(absl::Span<const LocalShard> shards, BytesByGpu& counts);
Home ChooseHome(BytesByGpu counts);

// A v1::Layout.
std::string SerialiseLayout(absl::Span<const LocalShard> shards);

// Protobuf strings must be UTF-8. `what` names the text in the error.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace rdmad::tensors
