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
  DType dtype = DType::kU8;  // The type in the version, after any cast.
  std::byte* data = nullptr;
  Dims global_shape;
  Box box;
  Dims strides;  // Empty if dense.
  bool per_rank = false;
  std::optional<DType> cast_from;  // What `data` holds, if not `dtype`.
  Place place;

  // Set for a weight that is quantised, and for the shard of its scales, which follows it.
  std::optional<Fp8Scale> fp8;

  bool IsScales() const { return fp8 && dtype == DType::kF32; }

  // Whether a Quantiser must produce the shard, rather than a copy.
  bool AwaitsFp8() const { return fp8 && cast_from; }

  View view() const { return {data, box, strides}; }
  uint64_t size_bytes() const { return ByteCount(dtype, box); }

  // Returns whether a layout lists the two shards identically, ignoring their names.
  bool SameBoxAs(const LocalShard& other) const;

  // Like SameBoxAs, but the names must match too.
  bool SameEntryAs(const LocalShard& other) const { return name == other.name && SameBoxAs(other); }

  // Plans a copy of the shard to `dense`, which has room for size_bytes().
  absl::StatusOr<CopyOp> PlanCopyTo(std::byte* dense) const { return PlanCopyTo(dense, box); }

  // Points the shard at `dense`, which holds it densely as `dtype`. Copies nothing.
  void MoveTo(std::byte* dense, const Place& where = {});

  // Plans a copy of only `part` of the shard's box.
  absl::StatusOr<CopyOp> PlanCopyTo(std::byte* dense, const Box& part) const;

  // Returns a view of `part`, a box inside this shard's. Elements must be whole bytes.
  LocalShard Part(const Box& part) const;

  // Puts "tensor 'name': " before an error.
  absl::Status Blame(const absl::Status& status) const;
};

// Validates the caller's shards. A shard with `fp8` yields two: the weight, then its scales.
absl::StatusOr<std::vector<LocalShard>> CheckShards(absl::Span<const Shard> shards);

// The extra checks for shards that a pull will write: no cast, and no quantisation.
absl::Status CheckDestinations(absl::Span<const LocalShard> shards);

// Detects freed GPU memory and unusable streams, before a kernel would fail on them.
absl::Status CheckGpuMemory(absl::Span<const LocalShard> shards);

void DescribeGpu(const Gpu& gpu, v1::GpuState& state);

// The GPU on which the daemon should place the segments for some shards. Null means host memory.
struct Home {
  Gpu* gpu = nullptr;
  std::string host_staging;  // Why the host was chosen, although the shards are on GPUs.

  std::string uuid() const { return gpu == nullptr ? "" : gpu->info().uuid; }

  // Sets the request's `gpu_state`, if there is a GPU.
  template <typename Request>
  void TellOfGpu(Request& request) const {
    if (gpu != nullptr) DescribeGpu(*gpu, *request.mutable_gpu_state());
  }
};

// Chooses the shards' GPU, if they are on only one and it holds at least half of their bytes.
// Otherwise chooses the host.
Home ChooseHome(absl::Span<const LocalShard> shards);

// ChooseHome in two steps, for shards that come one at a time: call CountBytes on each first.
using BytesByGpu = std::map<Gpu*, uint64_t>;  // Null is the host.
void CountBytes(absl::Span<const LocalShard> shards, BytesByGpu& counts);
Home ChooseHome(BytesByGpu counts);

// Returns a serialised v1::Layout.
std::string SerialiseLayout(absl::Span<const LocalShard> shards);

// Protobuf strings must be UTF-8. `what` names the text in the error.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace rdmad::tensors
