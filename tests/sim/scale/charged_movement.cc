// Linked in place of daemon/gpu/movement.cc and daemon/parts/gather.cc. These touch no memory, and
// charge a worker instead.

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "tests/sim/scale/machine.h"
#include "tests/sim/scale/stamps.h"

namespace rdmad {
namespace {

using test::Hardware;
using test::Machine;

absl::Status NoBytes() { return Internal("simulated weights have no bytes"); }

void Charge(const Slice& slice, double Hardware::* speed) {
  test::Threads::Charge(test::TimeFor(slice.size_bytes, Machine::AtWork().hardware().*speed));
}

}  // namespace

namespace gpu {

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice) { return ChecksumsOf({slice})->front(); }

absl::Status SettleReads(const Segment& /*segment*/) { return absl::OkStatus(); }

absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& /*slices*/,
                                                  ThreadPool& /*threads*/) {
  return InvalidArgument("simulated ranks must hand in the checksums of their replicas");
}

absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& slices) {
  std::vector<uint64_t> checksums;
  checksums.reserve(slices.size());
  uint64_t size_bytes = 0;
  for (const Slice& slice : slices) {
    checksums.push_back(test::StampOf(slice));
    size_bytes += slice.size_bytes;
  }
  if (Machine& machine = Machine::AtWork(); machine.hardware().gpus == 0) {
    test::Threads::Charge(test::TimeFor(size_bytes, machine.hardware().hash_speed));
  } else if (!slices.empty()) {
    machine.HashOnGpu(slices.front().segment->id(), size_bytes);
  }
  return checksums;
}

uint64_t HashBatchBytes(const Segment& /*segment*/) {
  return Machine::AtWork().hardware().gpus == 0 ? 0 : kGpuHashBatchBytes;
}

absl::StatusOr<std::span<const std::byte>> ReadOnHost(const Slice& /*slice*/,
                                                      std::vector<std::byte>& /*buffer*/) {
  return NoBytes();
}

absl::StatusOr<std::vector<std::byte>> CopyToHost(const Slice& /*slice*/) { return NoBytes(); }

absl::Status CopyToGpu(std::span<const std::byte> /*bytes*/, const Slice& /*target*/) {
  return NoBytes();
}

absl::Status CopySlice(Gpus& /*gpus*/, const Slice& source, const Slice& target) {
  Charge(target, &Hardware::pack_speed);
  test::SetStamp(target, test::StampOf(source));
  return absl::OkStatus();
}

}  // namespace gpu

namespace parts {

absl::Status ListRanges(const Part& /*part*/, const plan::Cuts& /*cuts*/,
                        std::vector<Slice>& /*ranges*/) {
  return absl::OkStatus();
}

absl::StatusOr<std::span<const std::byte>> GatherOnHost(const Part& /*part*/,
                                                        const plan::Cuts& /*cuts*/,
                                                        std::vector<std::byte>& /*buffer*/) {
  return NoBytes();
}

absl::Status GatherPiece(gpu::Gpus& /*gpus*/, const Part& /*part*/, const plan::Piece& /*piece*/,
                         const Slice& target) {
  Charge(target, &Hardware::pack_speed);
  test::SetStamp(target, test::NewStamp());
  return absl::OkStatus();
}

}  // namespace parts
}  // namespace rdmad
