#include "kernels/gpu/cuda_memory.h"

#include <fcntl.h>

#include <cerrno>
#include <map>
#include <optional>
#include <utility>

#include "common/mutex.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad::cuda {
namespace {

class SharedMemory final : public GpuMemory {
 public:
  explicit SharedMemory(std::shared_ptr<const Primary> primary)
      : primary_(std::move(primary)), cuda_(primary_->library()) {}
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  ~SharedMemory() override {
    const Primary::Scope scope(*primary_);
    descriptor_ = {};
    dma_buf_ = {};
    if (mapped_) cuda_.cuMemUnmap(address_, size_bytes_);
    if (address_ != 0) cuda_.cuMemAddressFree(address_, size_bytes_);
    if (handle_) cuda_.cuMemRelease(*handle_);
  }

  absl::Status Create(uint64_t size_bytes) {
    const Primary::Scope scope(*primary_);
    RDMAD_RETURN_IF_ERROR(SetSize(size_bytes));
    const CUmemAllocationProp properties = Properties();
    CUmemGenericAllocationHandle handle = 0;
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuMemCreate, &handle, size_bytes_, &properties, 0));
    RDMAD_RETURN_IF_ERROR(Map(handle));
    RDMAD_RETURN_IF_ERROR(Grant(primary_->device(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    int fd = -1;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemExportToShareableHandle, &fd, handle,
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    descriptor_ = UniqueFd(fd);
    return absl::OkStatus();
  }

  absl::Status Import(int fd, uint64_t size_bytes, Access access) {
    const Primary::Scope scope(*primary_);
    RDMAD_RETURN_IF_ERROR(SetSize(size_bytes));
    CUmemGenericAllocationHandle handle = 0;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemImportFromShareableHandle, &handle,
                                          ToPointer(fd), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    RDMAD_RETURN_IF_ERROR(Map(handle));
    // Read-only access is only a safeguard, and not every driver offers it.
    if (access == Access::kReadOnly &&
        Grant(primary_->device(), CU_MEM_ACCESS_FLAGS_PROT_READ).ok()) {
      return absl::OkStatus();
    }
    return Grant(primary_->device(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  }

  std::byte* data() const override { return ToPointer(address_); }

  absl::StatusOr<UniqueFd> Share() const override {
    UniqueFd copy(fcntl(descriptor_.get(), F_DUPFD_CLOEXEC, 0));
    if (!copy.valid()) return ErrnoError(errno, "copying a GPU segment's descriptor");
    return copy;
  }

  // Exports the whole mapping, so that the range is aligned and lies within one allocation.
  absl::StatusOr<int> DmaBuf() override {
    const MutexLock lock(mutex_);
    if (dma_buf_.valid()) return dma_buf_.get();
    const Primary::Scope scope(*primary_);
    int fd = -1;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemGetHandleForAddressRange, &fd, address_,
                                          size_bytes_, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    dma_buf_ = UniqueFd(fd);
    return fd;
  }

  absl::Status AdmitPeer(const GpuInfo& peer) override {
    const MutexLock lock(mutex_);
    const auto [verdict, is_new] = peers_.try_emplace(peer.ordinal);
    if (is_new) verdict->second = GrantPeer(peer);
    return verdict->second;
  }

 private:
  CUmemAllocationProp Properties() const {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = primary_->device();
    properties.allocFlags.gpuDirectRDMACapable = static_cast<unsigned char>(cuda_.Attribute(
        primary_->device(), CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
    return properties;
  }

  absl::Status SetSize(uint64_t size_bytes) {
    const CUmemAllocationProp properties = Properties();
    size_t granule = 0;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemGetAllocationGranularity, &granule,
                                          &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    size_bytes_ = RoundUp(size_bytes, granule);
    return absl::OkStatus();
  }

  absl::Status Map(CUmemGenericAllocationHandle handle) {
    handle_ = handle;
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuMemAddressReserve, &address_, size_bytes_, 0, 0, 0));
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemMap, address_, size_bytes_, 0, handle, 0));
    mapped_ = true;
    return absl::OkStatus();
  }

  absl::Status Grant(CUdevice device, CUmemAccess_flags flags) const {
    CUmemAccessDesc access = {};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device;
    access.flags = flags;
    return RDMAD_CUDA_CALL(cuda_, cuMemSetAccess, address_, size_bytes_, &access, 1);
  }

  absl::Status GrantPeer(const GpuInfo& peer) const {
    const Primary::Scope scope(*primary_);
    CUdevice device = 0;
    int linked = 0;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuDeviceGet, &device, peer.ordinal));
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuDeviceCanAccessPeer, &linked, device, primary_->device()));
    if (linked == 0) return Unavailable("cuDeviceCanAccessPeer says no");
    return Grant(device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  }

  const std::shared_ptr<const Primary> primary_;
  const Library& cuda_;
  uint64_t size_bytes_ = 0;
  std::optional<CUmemGenericAllocationHandle> handle_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
  UniqueFd descriptor_;  // Set only in the process that allocated the memory.
  Mutex mutex_;
  UniqueFd dma_buf_ ABSL_GUARDED_BY(mutex_);
  std::map<int, absl::Status> peers_ ABSL_GUARDED_BY(mutex_);  // By ordinal.
};

}  // namespace

absl::StatusOr<std::unique_ptr<GpuMemory>> AllocateShared(std::shared_ptr<const Primary> primary,
                                                          uint64_t size_bytes) {
  auto memory = std::make_unique<SharedMemory>(std::move(primary));
  RDMAD_RETURN_IF_ERROR(memory->Create(size_bytes));
  return memory;
}

absl::StatusOr<std::unique_ptr<GpuMemory>> ImportShared(std::shared_ptr<const Primary> primary,
                                                        int fd, uint64_t size_bytes,
                                                        Access access) {
  auto memory = std::make_unique<SharedMemory>(std::move(primary));
  RDMAD_RETURN_IF_ERROR(memory->Import(fd, size_bytes, access));
  return memory;
}

}  // namespace rdmad::cuda
