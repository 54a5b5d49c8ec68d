// libcuda: devices and contexts.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>
#include <vector>

#include "tests/doubles/cuda.h"
#include "tests/doubles/gpu_ledger.h"

struct CUctx_st {  // NOLINT(readability-identifier-naming)
  int gpu = 0;
  int references = 0;
  unsigned flags = 0;
  int claim = -1;  // Of the memory that it takes.
};

namespace rdmad::doubles {
namespace {

constexpr uint64_t kContextsOfGpu = 160;               // So one takes 512 MiB of 80 GiB.
constexpr uint64_t kFirstKeyOfContexts = 1ULL << 38U;  // Beyond the inodes that name allocations.

std::array<CUctx_st, 16> contexts;
thread_local std::array<CUcontext, 8> stack;
thread_local size_t depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool IsDaemon() { return std::strcmp(program_invocation_short_name, "rdmad") == 0; }

std::vector<int> VisibleGpus() {
  const char* listed = secure_getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> gpus(listed == nullptr ? CurrentProfile()->gpus.size() : 0);
  std::iota(gpus.begin(), gpus.end(), 0);
  std::istringstream items(listed == nullptr ? "" : listed);
  for (std::string item; std::getline(items, item, ',');) gpus.push_back(std::stoi(item));
  return gpus;
}

Gpu Described(CUdevice device) { return CurrentProfile()->gpus.at(GpuOf(device).value()); }

CUresult Tell(const std::string& text, char* into, int room) {
  into[text.copy(into, room - 1)] = '\0';
  return CUDA_SUCCESS;
}

void NoteContext(const char* event, int gpu) {
  Note(std::string("context ") + event + " " + std::to_string(gpu) + " " +
       std::to_string(getpid()));
}

}  // namespace

std::optional<int> GpuOf(CUdevice device) {
  const std::vector<int> gpus = VisibleGpus();
  return static_cast<size_t>(device) < gpus.size() ? std::optional(gpus[device]) : std::nullopt;
}

std::optional<CUdevice> DeviceOf(int gpu) {
  const std::vector<int> gpus = VisibleGpus();
  const auto found = std::ranges::find(gpus, gpu);
  if (found == gpus.end()) return std::nullopt;
  return static_cast<CUdevice>(found - gpus.begin());
}

std::optional<int> CurrentGpu() {
  if (depth > 0 && stack.at(depth - 1)->references > 0) return stack.at(depth - 1)->gpu;
  Breach("a CUDA call with no live context");
  return std::nullopt;
}

bool WaitsBlock(int gpu) {
  const auto lock = Lock();
  return contexts.at(gpu).flags == CU_CTX_SCHED_BLOCKING_SYNC;
}

CUresult Refuse(const std::string& breach, CUresult result) {
  Breach(breach);
  return result;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  while (IsDaemon() && std::ranges::any_of(CurrentProfile()->gpus, &Gpu::hung)) usleep(10'000);
  return VisibleGpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  const auto profile = CurrentProfile();
  *version = profile->gpus.empty() || profile->gpus.front().driver == 0
                 ? CUDA_VERSION
                 : profile->gpus.front().driver;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = nullptr;
  if (error == CUDA_ERROR_OUT_OF_MEMORY) *name = "CUDA_ERROR_OUT_OF_MEMORY";
  if (error == CUDA_ERROR_NO_DEVICE) *name = "CUDA_ERROR_NO_DEVICE";
  if (error == CUDA_ERROR_ECC_UNCORRECTABLE) *name = "CUDA_ERROR_ECC_UNCORRECTABLE";
  return *name == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(VisibleGpus().size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return GpuOf(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice device) {
  return Tell(Described(device).mig ? "Modelled GPU MIG 3g.40gb" : "Modelled GPU", name, room);
}

CUresult cuDeviceGetPCIBusId(char* address, int room, CUdevice device) {
  return Tell(Described(device).pci_address, address, room);
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  CurrentProfile()->name.copy(uuid->bytes, 4);
  uuid->bytes[sizeof(uuid->bytes) - 1] = static_cast<char>(GpuOf(device).value());
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = Described(device).memory_bytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const std::map<CUdevice_attribute, int> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, Described(device).generation},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, Described(device).dma_buf ? 1 : 0},
      {CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
       Described(device).pins_read_only ? 1 : 0},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
       Described(device).exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
       Described(device).orders_rdma_writes ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
                                            : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
       CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST}};
  if (!known.contains(attribute))
    return Refuse("a question, such as of a GPU's size, that nothing should depend on");
  *value = known.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  *can = device != peer && Described(device).linked && Described(peer).linked ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  if (!IsDaemon()) return Refuse("the flags of an application's context were changed");
  const int gpu = GpuOf(device).value();
  const auto lock = Lock();
  contexts.at(gpu).flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  const int gpu = GpuOf(device).value();
  const auto lock = Lock();
  CUctx_st& context = contexts.at(gpu);
  if (context.references == 0) {
    const Gpu described = Described(device);
    const uint64_t size_bytes = described.memory_bytes / kContextsOfGpu;
    if (described.largest_allocation == 0 || FreeGpuBytes(gpu) < size_bytes)
      return CUDA_ERROR_OUT_OF_MEMORY;
    if (described.exclusive && IsDaemon()) return Refuse("the daemon took an exclusive GPU");
    context.claim = ClaimGpuMemory(gpu, kFirstKeyOfContexts + getpid(), size_bytes);
    NoteContext("made", gpu);
  }
  context.gpu = gpu;
  ++context.references;
  *out = &context;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const int gpu = GpuOf(device).value();
  const auto lock = Lock();
  if (contexts.at(gpu).references == 0) return Refuse("a context was released twice");
  if (--contexts.at(gpu).references > 0) return CUDA_SUCCESS;
  close(contexts.at(gpu).claim);
  NoteContext("gone", gpu);
  const bool leaks = std::ranges::any_of(Ranges(), [gpu](const auto& entry) {
    const Range& range = entry.second;
    return range.physical != nullptr ? range.physical->gpu == gpu : range.may_write.contains(gpu);
  });
  return leaks ? Refuse("a context went before its memory") : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  stack.at(depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* popped) {
  if (depth == 0) return Refuse("a context was popped that nobody pushed");
  *popped = stack.at(--depth);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
