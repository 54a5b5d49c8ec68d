// libcuda: streams, copies and launches. A launch runs the kernel's own code, on the CPU.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <set>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "tests/doubles/cuda.h"
#include "tests/support/kernels_on_cpu.h"

// NOLINTBEGIN(readability-identifier-naming)
struct CUstream_st {
  int gpu = 0;
  bool capturing = false;
  std::mutex running;
  std::deque<std::function<void()>> work;  // Under the lock, though it runs without.
};

struct CUfunc_st {
  int gpu = 0;
  rdmad::gpu::Kernel kernel = {};
};

struct CUmod_st {
  int gpu = 0;
  std::deque<CUfunc_st> functions;
};
// NOLINTEND(readability-identifier-naming)

namespace rdmad::doubles {
namespace {

// What the work of the stream that this thread is running has read and written.
struct Traffic {
  uint64_t device_bytes = 0;
  uint64_t pcie_bytes = 0;
};
thread_local Traffic traffic;

// Under the lock.
std::set<CUstream>& CreatedStreams() {
  static auto* streams = new std::set<CUstream>();
  return *streams;
}

// Checks and counts every access that one GPU makes. Under the lock.
class CheckedMemory {
 public:
  explicit CheckedMemory(int gpu) : gpu_(gpu) {}
  CheckedMemory(const CheckedMemory&) = delete;
  CheckedMemory& operator=(const CheckedMemory&) = delete;
  ~CheckedMemory() {
    traffic.device_bytes += counted_.device_bytes;
    traffic.pcie_bytes += counted_.pcie_bytes;
  }

  template <typename T>
  T Load(uint64_t address) {
    T value;
    std::memcpy(&value, Find(address, sizeof(T), alignof(T), /*writing=*/false), sizeof(T));
    return value;
  }

  template <typename T>
  void Store(uint64_t address, const T& value) {
    std::memcpy(Find(address, sizeof(T), alignof(T), /*writing=*/true), &value, sizeof(T));
  }

  char* Find(uint64_t address, uint64_t size, uint64_t alignment, bool writing) {
    if (address % alignment != 0) throw std::runtime_error("a misaligned access");
    auto& known = known_.at(writing ? 1 : 0);
    for (const Range* range : known) {
      if (range != nullptr && address - range->start < range->size_bytes &&
          size <= range->start + range->size_bytes - address) {
        return Count(*range, address, size);
      }
    }
    const Range* range = FindRange(address, size);
    if (range == nullptr || !range->may_write.contains(gpu_) ||
        (writing && !range->may_write.at(gpu_))) {
      throw std::runtime_error("an access to memory that this GPU may not touch");
    }
    known = {range, known[0]};
    return Count(*range, address, size);
  }

 private:
  char* Count(const Range& range, uint64_t address, uint64_t size) {
    (range.physical != nullptr ? counted_.device_bytes : counted_.pcie_bytes) += size;
    return range.BytesAt(address);
  }

  Traffic counted_;
  const int gpu_;
  std::array<std::array<const Range*, 2>, 2> known_ = {};  // The last two read, and written.
};

// Blocks run last first, since a GPU promises no order.
void RunKernel(const CUfunc_st& function, const gpu::Launch& launch, uint32_t blocks) {
  for (uint32_t block = blocks; block-- > 0;) {
    const auto lock = Lock();
    CheckedMemory memory(function.gpu);
    RunBlockOnCpu(function.kernel, memory, launch, block);
  }
}

CUstream Resolve(CUstream stream) {
  static auto* defaults = new std::array<CUstream_st, 16>();
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return nullptr;
  if (stream == nullptr) {
    const auto lock = Lock();
    (stream = &defaults->at(*gpu))->gpu = *gpu;
  }
  if (stream->gpu == *gpu) return stream;
  Breach("a stream was used in another GPU's context");
  return nullptr;
}

CUresult Queue(CUstream given, std::function<void()> work) {
  CUstream stream = Resolve(given);
  if (stream == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const auto lock = Lock();
  if (stream->capturing) return Refuse("work was recorded into a graph");
  stream->work.push_back(std::move(work));
  return CUDA_SUCCESS;
}

bool IsKnownToCuda(uint64_t address) {
  const auto lock = Lock();
  return FindRange(address) != nullptr;
}

char* OnHost(uint64_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  constexpr uint32_t kFatbinMagic = 0xBA55ED50;
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  if (*static_cast<const uint32_t*>(image) != kFatbinMagic)
    return Refuse("a module that is no fatbin");
  int driver = 0;
  cuDriverGetVersion(&driver);
  if (driver / 1000 < CUDA_VERSION / 1000) return CUDA_ERROR_INVALID_IMAGE;
  if (CurrentProfile()->gpus.at(*gpu).generation < 8) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *out = std::make_unique<CUmod_st>(CUmod_st{*gpu}).release();
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  const auto* found = std::ranges::find(gpu::kKernelNames, std::string_view(name));
  if (found == gpu::kKernelNames.end()) return CUDA_ERROR_NOT_FOUND;
  const auto kernel = static_cast<gpu::Kernel>(found - gpu::kKernelNames.begin());
  *out = &module->functions.emplace_back(CUfunc_st{module->gpu, kernel});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete module;
  return CurrentGpu() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  if (flags != CU_STREAM_NON_BLOCKING) return Refuse("a stream that waits for the default one");
  (*out = std::make_unique<CUstream_st>().release())->gpu = *gpu;
  const auto lock = Lock();
  CreatedStreams().insert(*out);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  const std::unique_ptr<CUstream_st> owned(stream);
  auto lock = Lock();
  CreatedStreams().erase(stream);
  lock.unlock();
  return stream->work.empty() ? CUDA_SUCCESS : Refuse("a stream was destroyed with work on it");
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  stream->capturing = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  stream->capturing = false;
  *graph = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream given, CUstreamCaptureStatus* status) {
  const CUstream_st* stream = Resolve(given);
  if (stream == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream given) {
  CUstream stream = Resolve(given);
  if (stream == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const Gpu described = CurrentProfile()->gpus.at(stream->gpu);
  Note("wait " + std::to_string(getpid()) + (WaitsBlock(stream->gpu) ? " sleeping" : " spinning"));
  const std::scoped_lock in_order(stream->running);
  auto lock = Lock();
  const std::deque<std::function<void()>> work = std::exchange(stream->work, {});
  lock.unlock();
  if (described.failed) return CUDA_ERROR_ECC_UNCORRECTABLE;
  const auto began = std::chrono::steady_clock::now();
  traffic = {};
  try {
    for (const std::function<void()>& step : work) step();
  } catch (const std::runtime_error& fault) {
    return Refuse(fault.what(), CUDA_ERROR_ILLEGAL_ADDRESS);
  }
  // The CPU has most likely taken longer than the GPU would have.
  std::this_thread::sleep_until(
      began + std::chrono::duration<double>(
                  described.turn_seconds +
                  (static_cast<double>(traffic.device_bytes) / described.device_bytes_per_second) +
                  (static_cast<double>(traffic.pcie_bytes) / described.pcie_bytes_per_second)));
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  const std::optional<int> gpu = CurrentGpu();
  std::vector<CUstream> streams = {nullptr};
  auto lock = Lock();
  std::ranges::copy_if(CreatedStreams(), std::back_inserter(streams),
                       [&](CUstream one) { return one->gpu == gpu && !one->work.empty(); });
  lock.unlock();
  for (CUstream stream : streams) {
    if (const CUresult result = cuStreamSynchronize(stream); result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return Queue(stream, [=] { function(argument); });
}

// Ordinary host memory is read at once, and written before the call returns.
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  const std::optional<int> gpu = CurrentGpu();
  if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
  std::optional<std::string> staged;
  if (!IsKnownToCuda(source)) staged.emplace(OnHost(source), size);
  const bool to_pageable = !IsKnownToCuda(target);
  Note("memcpy " + std::to_string(size) + (staged || to_pageable ? " pageable" : " direct"));
  const CUresult queued = Queue(stream, [=, staged = std::move(staged)] {
    const auto lock = Lock();
    CheckedMemory memory(*gpu);
    if (staged || to_pageable) traffic.pcie_bytes += size;
    std::memcpy(to_pageable ? OnHost(target) : memory.Find(target, size, 1, /*writing=*/true),
                staged ? staged->data() : memory.Find(source, size, 1, /*writing=*/false), size);
  });
  return queued == CUDA_SUCCESS && to_pageable ? cuStreamSynchronize(stream) : queued;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned /*shared_bytes*/, CUstream stream, void** arguments,
                        void** /*extra*/) {
  const int gpu = function->gpu;
  if (CurrentGpu() != gpu || blocks == 0 || threads != gpu::kBlockThreads ||
      blocks_y * blocks_z * threads_y * threads_z != 1) {
    return Refuse("a malformed launch");
  }
  const auto launch = *static_cast<const gpu::Launch*>(arguments[0]);
  const char* copying = launch.hashes != 0 ? "hashing" : "plain";
  const std::array kinds = {copying, "fp8", "encode", "patch"};
  Note("launch " + std::to_string(getpid()) + " " + std::to_string(launch.entry_count) + " " +
       kinds.at(static_cast<size_t>(function->kernel)));
  return Queue(stream, [=] { RunKernel(*function, launch, blocks); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
