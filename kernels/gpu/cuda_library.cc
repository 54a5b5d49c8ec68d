#include "kernels/gpu/cuda_library.h"

#include <utility>

#include "common/dynamic_library.h"
#include "common/status.h"
#include "kernels/gpu/driver.h"

namespace rdmad::cuda {
namespace {

// Kernels load on the drivers of their toolkit's major release, and on later ones.
constexpr bool kIsCuda12 = CUDA_VERSION < 13'000;
constexpr int kOldestVersion = kIsCuda12 ? 12'020 : CUDA_VERSION / 1000 * 1000;

absl::Status CheckVersion(int version) {
  if (version >= kOldestVersion) return absl::OkStatus();
  return FailedPrecondition(
      "the NVIDIA driver is for %s, and this build of rdmad needs one for %s or later; %s",
      NameRelease(version), NameRelease(kOldestVersion),
      kIsCuda12 ? "upgrade the driver to release 535 or later"
                : "use a build made with CUDA 12.8, which runs on release 535 or later");
}

}  // namespace

std::string NameRelease(int version) {
  return absl::StrFormat("CUDA %d.%d", version / 1000, version % 1000 / 10);
}

absl::StatusOr<std::shared_ptr<const Library>> Library::Load() {
  DynamicLibrary file("libcuda.so.1");
  auto library = std::make_shared<Library>();

  // Check the version first, because an old driver also lacks some of the functions.
  file.Bind(library->cuDriverGetVersion, "cuDriverGetVersion");
  RDMAD_RETURN_IF_ERROR(file.status());
  int version = 0;
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library, cuDriverGetVersion, &version));
  RDMAD_RETURN_IF_ERROR(CheckVersion(version));

#define RDMAD_QUOTE(renamed) #renamed
#define RDMAD_BIND(name) file.Bind(library->name, RDMAD_QUOTE(name));
  RDMAD_CUDA_FUNCTIONS(RDMAD_BIND)
#undef RDMAD_BIND
#undef RDMAD_QUOTE
  RDMAD_RETURN_IF_ERROR(file.status());
  const CUresult result = library->cuInit(0);
  const absl::Status started = library->Check(result, "cuInit");
  // cuInit returns this in a forked child whose parent had used CUDA, as through torch.
  if (result == CUDA_ERROR_NOT_INITIALIZED) return WithAdvice(started, kCudaForkAdvice);
  RDMAD_RETURN_IF_ERROR(started);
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

// Switches to relaxed capture mode, because in the default mode our calls would invalidate a CUDA
// graph that another thread is capturing. If the push fails, the calls that follow report why.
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
