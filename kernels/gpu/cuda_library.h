#pragma once

#include <cuda.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::cuda {

// Every function of libcuda that we call. cuda.h's macros rename some to their current versions,
// such as cuMemAlloc_v2. The renaming applies alike to this list, the bound symbols and the calls.
#define RDMAD_CUDA_FUNCTIONS(X)        \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorName)                    \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetUuid_v2)                \
  X(cuDeviceGetPCIBusId)               \
  X(cuDeviceTotalMem)                  \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceCanAccessPeer)             \
  X(cuDevicePrimaryCtxSetFlags)        \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuCtxSynchronize)                  \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuModuleLoadData)                  \
  X(cuModuleGetFunction)               \
  X(cuModuleUnload)                    \
  X(cuLaunchKernel)                    \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamIsCapturing)               \
  X(cuStreamSynchronize)               \
  X(cuMemcpyAsync)                     \
  X(cuMemGetInfo)                      \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemHostAlloc)                    \
  X(cuMemFreeHost)                     \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuMemHostGetDevicePointer)         \
  X(cuMemGetAllocationGranularity)     \
  X(cuMemCreate)                       \
  X(cuMemRelease)                      \
  X(cuMemAddressReserve)               \
  X(cuMemAddressFree)                  \
  X(cuMemMap)                          \
  X(cuMemUnmap)                        \
  X(cuMemSetAccess)                    \
  X(cuMemExportToShareableHandle)      \
  X(cuMemImportFromShareableHandle)    \
  X(cuMemGetHandleForAddressRange)     \
  X(cuPointerGetAttributes)            \
  X(cuFlushGPUDirectRDMAWrites)

// Formats a version from cuDriverGetVersion, as in "CUDA 12.2".
std::string NameRelease(int version);

struct Library {
  // Fails if the driver is too old for our kernels.
  static absl::StatusOr<std::shared_ptr<const Library>> Load();

  // Returns OK, or an error such as "cuMemCreate: CUDA_ERROR_OUT_OF_MEMORY (error 2)".
  absl::Status Check(CUresult result, const char* call) const;

  // Returns zero if the driver does not know the attribute.
  int Attribute(CUdevice device, CUdevice_attribute attribute) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RDMAD_DECLARE(name) decltype(&::name) name = nullptr;
  RDMAD_CUDA_FUNCTIONS(RDMAD_DECLARE)  // NOLINT(readability-identifier-naming)
#undef RDMAD_DECLARE
};

// Calls a function of `library`, and gives its result as a status.
#define RDMAD_CUDA_CALL(library, name, ...) (library).Check((library).name(__VA_ARGS__), #name)

// A GPU's primary context, retained. Everything made in it keeps it alive.
class Primary {
 public:
  // Makes the context current on this thread, for the scope's lifetime.
  class Scope {
   public:
    explicit Scope(const Primary& primary);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Library& library_;
    const bool pushed_;
    CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  static absl::StatusOr<std::shared_ptr<const Primary>> Retain(
      std::shared_ptr<const Library> library, int ordinal);
  Primary(const Primary&) = delete;
  Primary& operator=(const Primary&) = delete;
  ~Primary();

  const Library& library() const { return *library_; }
  CUdevice device() const { return device_; }

 private:
  Primary(std::shared_ptr<const Library> library, CUdevice device, CUcontext context);

  const std::shared_ptr<const Library> library_;
  const CUdevice device_;
  CUcontext context_;
};

inline CUdeviceptr ToAddress(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline std::byte* ToPointer(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace rdmad::cuda
