#include "daemon/gpu/gpus.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "daemon/base/log.h"

namespace rdmad::gpu {

absl::StatusOr<std::shared_ptr<GpuDriver>> Gpus::Driver() {
  const MutexLock lock(mutex_);
  if (driver_ != nullptr) return driver_;
  const absl::StatusOr<std::shared_ptr<GpuDriver>> loaded = GpuDriver::Load();
  if (!loaded.ok()) return Diagnose(Problem::kGpuUnavailable, loaded.status());
  return driver_ = *loaded;
}

absl::StatusOr<GpuInfo> Gpus::Find(const std::string& uuid) {
  RDMAD_ASSIGN_OR_RETURN(const auto driver, Driver());
  const auto found = std::ranges::find(driver->gpus(), uuid, &GpuInfo::uuid);
  if (found != driver->gpus().end()) return *found;
  return Diagnose(Problem::kGpuUnavailable,
                  NotFound("it is not among the %d that the daemon sees", driver->gpus().size()));
}

absl::StatusOr<std::shared_ptr<Gpu>> Gpus::Open(const std::string& uuid) {
  RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<InUse> in_use, Use(uuid));
  return std::shared_ptr<Gpu>(in_use, in_use->gpu.get());
}

absl::StatusOr<std::shared_ptr<Gpus::InUse>> Gpus::Use(const std::string& uuid) {
  RDMAD_ASSIGN_OR_RETURN(const auto driver, Driver());
  RDMAD_ASSIGN_OR_RETURN(const GpuInfo info, Find(uuid));
  MutexLock finding(mutex_);
  Slot& slot = slots_[uuid];
  finding.Unlock();

  const MutexLock opening(slot.mutex);
  if (std::shared_ptr<InUse> open = slot.in_use.lock()) return open;
  auto made = std::make_shared<InUse>();
  RDMAD_ASSIGN_OR_RETURN(made->gpu, Gpu::Open(*driver, info));
  LogInfo("opened %s (%s)", uuid, Printable(info.name));
  slot.in_use = made;
  return made;
}

absl::StatusOr<SegmentRef> Gpus::PackSpace(const Gpu& gpu, uint64_t size_bytes) {
  RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<InUse> in_use, Use(gpu.info().uuid));
  const MutexLock lock(in_use->mutex);
  if (in_use->pack_space == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(in_use->pack_space,
                           Segment::CreateOnGpu(Segment::kUnlisted, size_bytes, in_use->gpu));
  }
  return in_use->pack_space;
}

std::byte* Gpus::PinPool(const Gpu& gpu, const Segment& pool) {
  const std::shared_ptr<InUse> in_use = Use(gpu.info().uuid).value_or(nullptr);
  if (in_use == nullptr) return nullptr;
  const MutexLock lock(in_use->mutex);
  const auto [entry, is_new] = in_use->pools.try_emplace(pool.KeepMapped());
  PinnedPool& pinned = entry->second;
  const auto pin = [&]() -> absl::Status {
    RDMAD_ASSIGN_OR_RETURN(pinned.mapping, Mapping::Of(pool.fd(), Access::kReadWrite));
    RDMAD_ASSIGN_OR_RETURN(pinned.pin, gpu.context().Pin(pinned.mapping, Access::kReadWrite));
    return absl::OkStatus();
  };
  if (const absl::Status result = is_new ? pin() : absl::OkStatus(); !result.ok()) {
    LogWarning("cannot pin host memory for %s, so staging there takes one more copy: %s",
               gpu.info().uuid, result.message());
  }
  return pinned.pin == nullptr ? nullptr : pinned.mapping.data();
}

}  // namespace rdmad::gpu
