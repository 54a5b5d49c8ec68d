#include "transports/gpu_probe.h"

#include <algorithm>
#include <vector>

#include "common/status.h"
#include "kernels/checksum.h"
#include "transports/probe.h"

namespace rdmad {
namespace {

// Short, because a transfer waits for the probe, and a loopback read takes only microseconds.
constexpr absl::Duration kSilence = absl::Seconds(1);

// A test's buffers: the pattern on the host, a copy of it on the GPU, and a zeroed GPU target.
struct Bench {
  Slice pattern;
  Slice source;
  Slice target;
};

absl::StatusOr<Bench> SetUp(const std::shared_ptr<Gpu>& gpu) {
  RDMAD_ASSIGN_OR_RETURN(const Slice pattern, NewProbePattern(kProbeBytes));
  RDMAD_ASSIGN_OR_RETURN(const SegmentRef segment,
                         Segment::CreateOnGpu(Segment::kUnlisted, kGpuPageBytes, gpu));
  Bench bench = {pattern, {segment, 0, kProbeBytes}, {segment, kProbeBytes, kProbeBytes}};
  RDMAD_RETURN_IF_ERROR(gpu->CopyBytes(bench.source.data(), pattern.bytes()));
  RDMAD_RETURN_IF_ERROR(gpu->CopyBytes(bench.target.data(), std::vector<std::byte>(kProbeBytes)));
  return bench;
}

absl::Status Compare(Gpu& gpu, const Bench& bench) {
  std::vector<std::byte> arrived(kProbeBytes);
  RDMAD_RETURN_IF_ERROR(gpu.CopyBytes(arrived.data(), bench.target.bytes()));
  if (std::ranges::equal(arrived, bench.pattern.bytes())) return absl::OkStatus();
  return DataLoss("it arrived with wrong data");
}

absl::Status ReadOwn(Port& port, const Slice& source, const Slice& target) {
  RDMAD_ASSIGN_OR_RETURN(const Grant grant, port.Expose(source));
  RDMAD_ASSIGN_OR_RETURN(const std::unique_ptr<Channel> channel, port.Dial(1));
  RDMAD_ASSIGN_OR_RETURN(const Accepted accepted, port.Accept(channel->address()));
  RDMAD_RETURN_IF_ERROR(channel->Connect(accepted.address, port.LoopbackHost()));
  return ReadOrGiveUp(port, *channel, grant.remote, target, kSilence);
}

absl::Status ReadOwnHostMemory(Port& port, const Slice& pattern) {
  RDMAD_ASSIGN_OR_RETURN(const SegmentRef target, Segment::Create(Segment::kUnlisted, kProbeBytes));
  RDMAD_RETURN_IF_ERROR(port.Register(Slice::Of(target)).status());
  return ReadOwn(port, pattern, {target, 0, kProbeBytes});
}

}  // namespace

absl::Status ProveGpuDirect(Port& port, const std::shared_ptr<Gpu>& gpu, GpuDirect method) {
  const absl::StatusOr<Bench> bench = SetUp(gpu);
  if (!bench.ok()) return Diagnose(Problem::kGpuFailed, bench.status());
  const absl::Status registered = port.RegisterGpu(bench->source.segment, method);
  if (!registered.ok()) return Diagnose(Problem::kGpuDirectUnavailable, registered);

  absl::Status read = ReadOwn(port, bench->source, bench->target);
  if (read.ok()) read = gpu->context().FlushRdmaWrites();
  if (read.ok()) read = Compare(*gpu, *bench);
  if (read.ok()) return read;
  if (!ReadOwnHostMemory(port, bench->pattern).ok()) {
    return Diagnose(Problem::kGpuDirectUnavailable,
                    Unavailable("it cannot be tested, as the port does not reach itself"));
  }
  return Diagnose(
      Problem::kGpuDirectBroken,
      Unavailable("a test transfer works in host memory, and not on the GPU (%s)", read.message()));
}

absl::Status ProveGpu(const std::shared_ptr<Gpu>& gpu) {
  RDMAD_ASSIGN_OR_RETURN(const Bench bench, SetUp(gpu));
  RDMAD_ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums,
                         gpu->Snapshot({{bench.source.data(), bench.target.data(), kProbeBytes}},
                                       {bench.target.bytes()}));
  RDMAD_RETURN_IF_ERROR(WithContext(Compare(*gpu, bench), "a test copy failed"));
  if (checksums.front() == Checksum(bench.pattern.bytes())) return absl::OkStatus();
  return DataLoss("the GPU's checksum of a test pattern is not the CPU's");
}

}  // namespace rdmad
