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
  Machine& machine = Machine::AtWork();
  machine.Charge(test::TimeFor(slice.size_bytes, machine.hardware().*speed));
}

}  // namespace

namespace gpu {

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice) {
  Charge(slice, &Hardware::hash_speed);
  return test::StampOf(slice);
}

absl::Status SettleReads(const Segment& /*segment*/) { return absl::OkStatus(); }

absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& /*slices*/,
                                                  ThreadPool& /*threads*/) {
  return InvalidArgument("simulated ranks must hand in the checksums of their replicas");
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

absl::StatusOr<std::span<const std::byte>> GatherOnHost(const plan::PartIndex& /*part*/,
                                                        const SegmentRef& /*segment*/,
                                                        const plan::Cuts& /*cuts*/,
                                                        std::vector<std::byte>& /*buffer*/) {
  return NoBytes();
}

absl::Status GatherPiece(gpu::Gpus& /*gpus*/, const plan::PartIndex& /*part*/,
                         const SegmentRef& /*segment*/, const plan::Cuts& /*cuts*/,
                         const Slice& target) {
  Charge(target, &Hardware::pack_speed);
  test::SetStamp(target, test::NewStamp());
  return absl::OkStatus();
}

}  // namespace parts
}  // namespace rdmad
