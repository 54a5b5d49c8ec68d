#include "kernels/gpu/cuda_library.h"

#include <utility>

#include "common/dynamic_library.h"
#include "common/status.h"

namespace rdmad::cuda {

absl::StatusOr<std::shared_ptr<const Library>> Library::Load() {
  DynamicLibrary file("libcuda.so.1");
  auto library = std::make_shared<Library>();
#define RDMAD_QUOTE(renamed) #renamed
#define RDMAD_BIND(name) file.Bind(library->name, RDMAD_QUOTE(name));
  RDMAD_CUDA_FUNCTIONS(RDMAD_BIND)
#undef RDMAD_BIND
#undef RDMAD_QUOTE
  RDMAD_RETURN_IF_ERROR(file.status());
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library, cuInit, 0));
  return library;
}

absl::Status Library::Check(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  const ErrorFormatter error = result == CUDA_ERROR_OUT_OF_MEMORY ? ResourceExhausted : Unavailable;
  return error("%s: %s (error %d)", call, name, result);
}

int Library::Attribute(CUdevice device, CUdevice_attribute attribute) const {
  int value = 0;
  return cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
}

// In the usual capture mode, our calls would spoil a graph that another thread is recording. If the
// context cannot be entered, the calls that follow say why.
Primary::Scope::Scope(const Primary& primary)
    : library_(primary.library()),
      pushed_(library_.cuCtxPushCurrent(primary.context_) == CUDA_SUCCESS) {
  library_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

Primary::Scope::~Scope() {
  library_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  CUcontext popped = nullptr;
  if (pushed_) library_.cuCtxPopCurrent(&popped);
}

absl::StatusOr<std::shared_ptr<const Primary>> Primary::Retain(
    std::shared_ptr<const Library> library, int ordinal) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library, cuDeviceGet, &device, ordinal));
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library, cuDevicePrimaryCtxRetain, &context, device));
  return std::shared_ptr<const Primary>(new Primary(std::move(library), device, context));
}

Primary::Primary(std::shared_ptr<const Library> library, CUdevice device, CUcontext context)
    : library_(std::move(library)), device_(device), context_(context) {}

Primary::~Primary() { library_->cuDevicePrimaryCtxRelease(device_); }

}  // namespace rdmad::cuda
