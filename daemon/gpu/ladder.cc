#include "daemon/gpu/ladder.h"

#include "absl/strings/str_cat.h"
#include "common/clock.h"
#include "common/status.h"
#include "daemon/base/log.h"
#include "transports/discovery/sysfs.h"
#include "transports/gpu_probe.h"

namespace rdmad::gpu {
namespace {

// How long Distrust lasts. The fault may lie elsewhere, so GPUDirect is then tested again.
constexpr absl::Duration kDistrustTime = absl::Minutes(1);

std::string NamePair(const Port& port, const GpuInfo& gpu) {
  return absl::StrCat(port.info().name, " and ", gpu.uuid);
}

absl::Status Warn(const Port& port, const GpuInfo& gpu, const Finding& finding) {
  absl::Status error = WithContext(finding.ToError(), NamePair(port, gpu));
  LogWarning("%s", Finding::Of(error).ToString());
  return error;
}

}  // namespace

const char* Rung::name() const {
  if (!direct) return "host";
  return direct == GpuDirect::kDmaBuf ? "dma-buf" : "peermem";
}

absl::Status GpuLadder::Reach(const std::shared_ptr<Port>& port, const SegmentRef& segment) {
  if (!port->info().rdma) return Unavailable("it is not an RDMA port");
  const GpuInfo& gpu = segment->gpu()->info();
  const std::shared_ptr<Pair> pair = FindPair(port, gpu);
  const MutexLock lock(pair->mutex);
  const Rung rung = Settle(*pair, *port, segment->gpu());
  if (!rung.direct) return WithContext(rung.finding->ToError(), NamePair(*port, gpu));

  // A large segment can fail where the test did not, as when the GPU's PCIe window is small.
  if (const auto failure = segment->FindRegistration<absl::Status>(pair.get())) return *failure;
  const absl::Status registered = port->RegisterGpu(segment, *rung.direct);
  if (registered.ok()) return absl::OkStatus();
  auto failure = std::make_shared<absl::Status>(
      Warn(*port, gpu, {Problem::kGpuDirectUnavailable, std::string(registered.message())}));
  segment->Register<absl::Status>(pair, [&] { return failure; }).IgnoreError();
  return *failure;
}

Rung GpuLadder::Reexamine(const std::shared_ptr<Port>& port, const std::shared_ptr<Gpu>& gpu) {
  const std::shared_ptr<Pair> pair = FindPair(port, gpu->info());
  const MutexLock lock(pair->mutex);
  if (pair->rung && !pair->rung->direct && !pair->distrusted_until) pair->rung.reset();
  return Settle(*pair, *port, gpu);
}

void GpuLadder::Distrust(const std::shared_ptr<Port>& port, const GpuInfo& gpu) {
  const std::shared_ptr<Pair> pair = FindPair(port, gpu);
  const MutexLock lock(pair->mutex);
  if (!pair->rung || !pair->rung->direct) return;
  pair->rung = {.finding =
                    Finding{Problem::kGpuDirectCorrupt,
                            "a piece that was read straight into the GPU failed its checksum"}};
  pair->distrusted_until = MonotonicNow() + kDistrustTime;
  Warn(*port, gpu, *pair->rung->finding).IgnoreError();
}

std::shared_ptr<GpuLadder::Pair> GpuLadder::FindPair(const std::shared_ptr<Port>& port,
                                                     const GpuInfo& gpu) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Pair>& pair = pairs_[{gpu.uuid, port->info().name}];
  if (pair == nullptr || pair->port.owner_before(port) || port.owner_before(pair->port)) {
    pair = std::make_shared<Pair>();
    pair->port = port;
  }
  return pair;
}

Rung GpuLadder::Settle(Pair& pair, Port& port, const std::shared_ptr<Gpu>& gpu) {
  const std::string& address = gpu->info().pci_address;
  if (proximity_.IsFar(address, port.info())) {
    const bool is_across = proximity_.Distance(address, port.info()) == PciDistance::kOtherSocket;
    return {.finding =
                Finding{Problem::kGpuFar, is_across ? "they are on different CPU sockets"
                                                    : "only the CPU's root complex joins them"}};
  }
  if (pair.distrusted_until && *pair.distrusted_until < MonotonicNow()) {
    pair.distrusted_until.reset();
    pair.rung.reset();
  }
  if (pair.rung) return *pair.rung;
  Rung rung = Climb(port, gpu);
  // The test could not run, as when the GPU had no room for it, so the result is not remembered.
  if (rung.finding && rung.finding->problem == Problem::kGpuFailed) return rung;
  if (rung.direct) {
    LogInfo("%s use the %s rung", NamePair(port, gpu->info()), rung.name());
  } else {
    Warn(port, gpu->info(), *rung.finding).IgnoreError();
  }
  return pair.rung.emplace(std::move(rung));
}

Rung GpuLadder::Climb(Port& port, const std::shared_ptr<Gpu>& gpu) {
  const absl::Status dma_buf = gpu->info().dma_buf
                                   ? ProveGpuDirect(port, gpu, GpuDirect::kDmaBuf)
                                   : Unavailable("the GPU's driver does not offer it");
  if (dma_buf.ok()) return {GpuDirect::kDmaBuf};
  std::string story = absl::StrCat("dma-buf: ", dma_buf.message());

  const absl::Status peermem = ProveGpuDirect(port, gpu, GpuDirect::kPeermem);
  if (peermem.ok()) return {GpuDirect::kPeermem, Finding{Problem::kPeermem, story}};
  absl::StrAppend(&story, "; peermem: ", peermem.message(),
                  FindPeermemModule().empty() ? ", and nvidia_peermem is not loaded" : "");
  for (const Problem worse : {Problem::kGpuFailed, Problem::kGpuDirectBroken}) {
    if (Finding::Of(dma_buf).problem == worse || Finding::Of(peermem).problem == worse) {
      return {.finding = Finding{worse, story}};
    }
  }
  return {.finding = Finding{Problem::kGpuDirectUnavailable, story}};
}

}  // namespace rdmad::gpu
