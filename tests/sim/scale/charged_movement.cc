// Linked in place of daemon/gpu/movement.cc and daemon/parts/gather.cc. These touch no memory, and
// charge a worker instead.

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "tests/sim/scale/machine.h"
#include "tests/sim/scale/stamps.h"

namespace rdmad {
namespace {

using test::Machine;

uint64_t BytesOf(const std::vector<Slice>& slices) {
  uint64_t size_bytes = 0;
  for (const Slice& slice : slices) size_bytes += slice.size_bytes;
  return size_bytes;
}

std::vector<uint64_t> StampsOf(const std::vector<Slice>& slices) {
  std::vector<uint64_t> stamps;
  stamps.reserve(slices.size());
  for (const Slice& slice : slices) stamps.push_back(test::StampOf(slice));
  return stamps;
}

}  // namespace

namespace gpu {

absl::StatusOr<Batch::Results> Run(Gpus& /*gpus*/, Gpu& gpu, const SliceBatch& batch) {
  if (batch.empty()) return Batch::Results();
  if (!batch.patches.empty() || !batch.encodings.empty()) {
    return Internal("simulated weights have no deltas");
  }
  uint64_t device_bytes = BytesOf(batch.hashed);
  uint64_t pcie_bytes = 0;
  for (const CopyOp& op : batch.gathers) device_bytes += 2 * op.TotalBytes();
  for (const auto& [source, target] : batch.copies) {
    const bool crosses_pcie = source.segment->gpu() == nullptr || target.segment->gpu() == nullptr;
    (crosses_pcie ? pcie_bytes : device_bytes) += target.size_bytes;
    test::SetStamp(target, test::StampOf(source));
  }
  Machine& machine = Machine::AtWork();
  machine.WaitForGpu(gpu.info().ordinal,
                     test::TimeFor(device_bytes, machine.hardware().gpu_hash_speed) +
                         test::TimeFor(pcie_bytes, machine.hardware().pcie_speed));
  return Batch::Results{.checksums = StampsOf(batch.hashed)};
}

std::byte* AddressFor(Gpus& /*gpus*/, const Gpu& /*gpu*/, const Slice& slice) {
  return slice.data();
}

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice) { return ChecksumsOf({slice}).front(); }

std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices, ThreadPool& /*threads*/) {
  return ChecksumsOf(slices);
}

std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices) {
  test::Threads::Charge(test::TimeFor(BytesOf(slices), Machine::AtWork().hardware().hash_speed));
  return StampsOf(slices);
}

}  // namespace gpu

namespace parts {

absl::Status ListRanges(const Part& /*part*/, const plan::Cuts& /*cuts*/,
                        std::vector<Range>& /*ranges*/) {
  return absl::OkStatus();
}

absl::StatusOr<std::span<const std::byte>> ReadPiece(const Part& /*part*/,
                                                     const plan::Cuts& /*cuts*/,
                                                     std::vector<std::byte>& /*buffer*/) {
  return Internal("simulated weights have no bytes");
}

absl::Status GatherAtHome(const Part& /*part*/, const plan::Cuts& /*cuts*/, const Slice& target) {
  test::Threads::Charge(test::TimeFor(target.size_bytes, Machine::AtWork().hardware().pack_speed));
  test::SetStamp(target, test::NewStamp());
  return absl::OkStatus();
}

absl::StatusOr<bool> GatherOnGpu(gpu::Gpus& /*gpus*/, const Part& /*part*/,
                                 const memory::Extents& /*extents*/, const plan::Piece& /*piece*/,
                                 const Slice& target, gpu::SliceBatch& batch) {
  batch.gathers.push_back({.run_bytes = target.size_bytes});
  test::SetStamp(target, test::NewStamp());
  return true;
}

}  // namespace parts
}  // namespace rdmad
