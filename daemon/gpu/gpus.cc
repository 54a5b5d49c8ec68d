#include "daemon/gpu/gpus.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/gpu/shares.h"

namespace rdmad::gpu {

struct Gpus::InUse {
  std::shared_ptr<Gpu> gpu;
  const std::shared_ptr<const void> key = std::make_shared<char>();  // For segments' registrations.
  std::atomic<bool> has_warned = false;
  Mutex mutex;
  SegmentRef pack_space ABSL_GUARDED_BY(mutex);
  // Each is a mapping of its own, since CUDA pins an address for only one context.
  std::map<const PinHandle*, std::unique_ptr<PinnedMapping>> pins ABSL_GUARDED_BY(mutex);
};

// A segment's handle on its pinned mapping. The mapping is released with the segment or with the
// CUDA context, whichever goes first. Neither keeps the other alive.
class Gpus::PinHandle {
 public:
  PinHandle(const std::shared_ptr<InUse>& owner, std::unique_ptr<PinnedMapping> pinned)
      : owner_(owner), pinned_(*pinned) {
    const MutexLock lock(owner->mutex);
    owner->pins[this] = std::move(pinned);
  }
  PinHandle(const PinHandle&) = delete;
  PinHandle& operator=(const PinHandle&) = delete;

  ~PinHandle() {
    const std::shared_ptr<InUse> owner = owner_.lock();
    if (owner == nullptr) return;
    MutexLock lock(owner->mutex);
    const auto unpinned = owner->pins.extract(this);
    lock.Unlock();
  }

  // Only while the owner lives.
  PinnedMapping& pinned() const { return pinned_; }

 private:
  const std::weak_ptr<InUse> owner_;
  PinnedMapping& pinned_;
};

absl::StatusOr<std::shared_ptr<GpuDriver>> Gpus::Driver() {
  const MutexLock lock(mutex_);
  if (driver_ != nullptr) return driver_;
  const absl::StatusOr<std::shared_ptr<GpuDriver>> loaded = load_();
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

std::vector<std::shared_ptr<Gpu>> Gpus::ListOpen() {
  std::vector<std::shared_ptr<Gpu>> open;
  const MutexLock lock(mutex_);
  for (const auto& [uuid, slot] : slots_) {
    if (const auto in_use = slot.in_use.lock()) open.emplace_back(in_use, in_use->gpu.get());
  }
  return open;
}

absl::StatusOr<std::shared_ptr<Gpus::InUse>> Gpus::Use(const std::string& uuid) {
  RDMAD_ASSIGN_OR_RETURN(const auto driver, Driver());
  RDMAD_ASSIGN_OR_RETURN(const GpuInfo info, Find(uuid));
  if (info.is_exclusive) {
    return Diagnose(Problem::kGpuExclusive,
                    FailedPrecondition("its compute mode admits no second process, and a context "
                                       "of the daemon's would lock the job out"));
  }
  MutexLock finding(mutex_);
  Slot& slot = slots_[uuid];
  finding.Unlock();

  const MutexLock opening(slot.mutex);
  finding.Lock();
  if (std::shared_ptr<InUse> open = slot.in_use.lock()) return open;
  finding.Unlock();
  auto made = std::make_shared<InUse>();
  RDMAD_ASSIGN_OR_RETURN(made->gpu, Gpu::Open(*driver, info, GpuDriver::Use::kAsOwner));
  LogInfo("opened %s (%s)", uuid, Printable(info.name));
  finding.Lock();
  slot.in_use = made;
  return made;
}

absl::StatusOr<SegmentRef> Gpus::PackSpace(const Gpu& gpu) {
  RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<InUse> in_use, Use(gpu.info().uuid));
  const MutexLock lock(in_use->mutex);
  if (in_use->pack_space != nullptr) return in_use->pack_space;
  const uint64_t size_bytes = PackSpaceBytes(gpu.info().memory_bytes);
  RDMAD_ASSIGN_OR_RETURN(const uint64_t free_bytes, gpu.context().FreeBytes());
  if (free_bytes < size_bytes + LowWaterBytes(gpu.info().memory_bytes)) {
    return ResourceExhausted("there is no room to pack pieces on %s", gpu.info().uuid);
  }
  RDMAD_ASSIGN_OR_RETURN(in_use->pack_space,
                         Segment::CreateOnGpu(Segment::kUnlisted, size_bytes, in_use->gpu));
  return in_use->pack_space;
}

std::byte* Gpus::Pin(const Gpu& gpu, const Slice& slice) {
  const std::shared_ptr<InUse> in_use = Use(gpu.info().uuid).value_or(nullptr);
  if (in_use == nullptr) return nullptr;
  Segment& segment = *slice.segment;
  const auto map = [&]() -> absl::StatusOr<std::shared_ptr<PinHandle>> {
    RDMAD_ASSIGN_OR_RETURN(auto pinned,
                           PinnedMapping::Make(segment.fd(), Access::kReadWrite, gpu.context()));
    return std::make_shared<PinHandle>(in_use, std::move(pinned));
  };
  const auto pin = [&]() -> absl::StatusOr<std::byte*> {
    if (segment.prefers_huge_pages()) RDMAD_RETURN_IF_ERROR(segment.Populate());
    RDMAD_ASSIGN_OR_RETURN(const auto handle, segment.Register<PinHandle>(in_use->key, map));
    RDMAD_RETURN_IF_ERROR(handle->pinned().Pin(slice.offset_bytes, slice.size_bytes));
    return handle->pinned().mapping().data() + slice.offset_bytes;
  };
  const absl::StatusOr<std::byte*> address = pin();
  if (!address.ok() && !in_use->has_warned.exchange(true)) {
    const absl::Status error = WithContext(address.status(), "pinning for " + gpu.info().uuid);
    LogWarning("%s", Finding::Of(Diagnose(Problem::kGpuUnpinned, error)).ToString());
  }
  return address.value_or(nullptr);
}

}  // namespace rdmad::gpu
