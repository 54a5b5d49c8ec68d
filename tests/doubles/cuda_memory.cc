// libcuda: memory.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/doubles/cuda.h"
#include "tests/doubles/gpu_ledger.h"

namespace rdmad::doubles {
namespace {

constexpr uint64_t kGranule = 2U << 20U;
constexpr uint64_t kPage = 4096;

using Handle = std::shared_ptr<Physical>;

// NOLINTBEGIN(performance-no-int-to-ptr)
void* ToPointer(uint64_t address) { return reinterpret_cast<void*>(address); }
Handle* FromHandle(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<Handle*>(handle);
}
// NOLINTEND(performance-no-int-to-ptr)

uint64_t ToAddress(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

uint64_t Reserve(uint64_t size, int protection = PROT_NONE) {
  return ToAddress(
      mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

bool Fits(int gpu, uint64_t size) {
  return size <= CurrentProfile()->gpus.at(gpu).largest_allocation && size <= FreeGpuBytes(gpu);
}

CUresult AddRange(Range range) {
  const auto lock = Lock();
  if (FindRange(range.start) != nullptr) return Refuse("addresses were mapped or pinned twice");
  Ranges()[range.start] = std::move(range);
  return CUDA_SUCCESS;
}

// Returns its size, or zero.
uint64_t RemoveRange(uint64_t start) {
  const bool entered = CurrentGpu().has_value();
  const auto lock = Lock();
  const auto removed = Ranges().extract(start);
  if (!entered || removed.empty()) return Breach("memory was freed that is not there");
  if (!removed.mapped().windows.empty()) Breach("memory was freed while a NIC had it");
  return removed.mapped().size_bytes;
}

CUresult Free(uint64_t start) {
  Note("waited for the whole device " + std::to_string(getpid()));
  const uint64_t size = RemoveRange(start);
  return munmap(ToPointer(start), size) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  *free_bytes = FreeGpuBytes(*gpu);
  *total_bytes = CurrentProfile()->gpus.at(*gpu).memory_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* out, size_t size) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  if (!Fits(*gpu, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *out = Reserve(size);
  return AddRange({*out, size, Physical::Create(*gpu, size, /*for_rdma=*/true), {{*gpu, true}}});
}

CUresult cuMemFree(CUdeviceptr address) { return Free(address); }

CUresult cuMemHostAlloc(void** out, size_t size, unsigned /*flags*/) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  *out = ToPointer(Reserve(size, PROT_READ | PROT_WRITE));
  return AddRange({ToAddress(*out), size, nullptr, {{*gpu, true}}});
}

CUresult cuMemFreeHost(void* start) { return Free(ToAddress(start)); }

CUresult cuMemHostRegister(void* start, size_t size, unsigned flags) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  if (!CurrentProfile()->gpus.at(*gpu).pins) return CUDA_ERROR_NOT_SUPPORTED;
  const bool writable = (flags & CU_MEMHOSTREGISTER_READ_ONLY) == 0;
  if (!writable && !CurrentProfile()->gpus.at(*gpu).pins_read_only) return CUDA_ERROR_NOT_SUPPORTED;
  Note("pin " + std::to_string(getpid()) + " " + std::to_string(gettid()) + " " +
       std::to_string(size));
  if (madvise(start, size, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) != 0) {
    return Refuse("pages were pinned for more than they allow");
  }
  return AddRange({ToAddress(start), size, nullptr, {{*gpu, writable}}});
}

CUresult cuMemHostUnregister(void* start) {
  return RemoveRange(ToAddress(start)) > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* out, void* start, unsigned /*flags*/) {
  *out = ToAddress(start);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granule, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  *granule = kGranule;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  const std::optional<int> gpu = GpuOf(properties->location.id);
  if (!gpu || size % kGranule != 0 || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return Refuse("a malformed cuMemCreate");
  }
  if (!Fits(*gpu, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *out =
      ToAddress(std::make_unique<Handle>(
                    Physical::Create(*gpu, size, properties->allocFlags.gpuDirectRDMACapable != 0))
                    .release());
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete FromHandle(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  *out = Reserve(size);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  if (const auto lock = Lock(); FindRange(address) != nullptr)
    return Refuse("mapped addresses were freed");
  munmap(ToPointer(address), size);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const Handle& physical = *FromHandle(handle);
  if (offset != 0 || size != physical->size_bytes)
    return Refuse("part of an allocation was mapped");
  return AddRange({address, size, physical});
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return RemoveRange(address) == size ? CUDA_SUCCESS : Refuse("part of a mapping was unmapped");
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t /*count*/) {
  const std::optional<int> gpu = GpuOf(access->location.id);
  const auto profile = CurrentProfile();
  const auto lock = Lock();
  Range* range = FindRange(address, size);
  if (range == nullptr || !gpu) return Refuse("access was set on what is not there");
  const int owner = range->physical->gpu;
  if (*gpu != owner && !(profile->gpus.at(*gpu).linked && profile->gpus.at(owner).linked)) {
    return Refuse("access was given to a GPU with no link to that one");
  }
  range->may_write[*gpu] = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  *static_cast<int*>(out) = fcntl((*FromHandle(handle))->fd, F_DUPFD_CLOEXEC, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* fd,
                                        CUmemAllocationHandleType /*type*/) {
  if (!CurrentProfile()->gpus.at(CurrentGpu().value()).imports) return CUDA_ERROR_NOT_SUPPORTED;
  Handle physical = Physical::Import(static_cast<int>(ToAddress(fd)));
  if (physical == nullptr || !DeviceOf(physical->gpu))
    return Refuse("an import of what this process cannot see");
  Note("import " + std::to_string(physical->gpu) + " " + std::to_string(getpid()));
  *out = ToAddress(std::make_unique<Handle>(std::move(physical)).release());
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void* out, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType /*type*/,
                                       unsigned long long /*flags*/) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  if (!CurrentProfile()->gpus.at(*gpu).dma_buf)
    return Refuse("a dma-buf from a driver that has none");
  const auto lock = Lock();
  if (FindRange(address, size) == nullptr || (address | size) % kPage != 0) {
    return Refuse("a dma-buf that is ragged, or spans allocations");
  }
  Note("dma-buf " + std::to_string(size));
  *static_cast<int*>(out) = NewDmaBuf(address, size);
  return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* questions, void** answers,
                                CUdeviceptr address) {
  const auto lock = Lock();
  const Range* range = FindRange(address);
  const bool on_gpu = range != nullptr && range->physical != nullptr;
  for (unsigned i = 0; i < count; ++i) {
    if (questions[i] == CU_POINTER_ATTRIBUTE_MAPPED) {
      *static_cast<bool*>(answers[i]) = range != nullptr;
    } else {
      *static_cast<int*>(answers[i]) =
          on_gpu ? DeviceOf(range->physical->gpu).value() : CU_DEVICE_INVALID;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  Note("flush " + std::to_string(getpid()));
  const auto lock = Lock();
  FlushWrites(*gpu);
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
