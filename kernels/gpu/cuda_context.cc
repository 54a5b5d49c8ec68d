#include "kernels/gpu/cuda_context.h"

#include <array>
#include <utility>

#include "common/status.h"
#include "kernels/gpu/cuda_memory.h"

// kernel.cu, compiled for each GPU architecture and as PTX. The build generates the definition.
extern "C" const unsigned long long kRdmadKernelImage[];

namespace rdmad::cuda {
namespace {

class Context final : public GpuContext {
 public:
  Context(std::shared_ptr<const Primary> primary, GpuInfo info)
      : primary_(std::move(primary)), cuda_(primary_->library()), info_(std::move(info)) {}

  absl::Status LoadKernel() {
    const Primary::Scope scope(*primary_);
    CUmodule module = nullptr;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuModuleLoadData, &module, kRdmadKernelImage));
    module_ = Own(module, cuda_.cuModuleUnload);
    for (size_t i = 0; i < kernels_.size(); ++i) {
      RDMAD_RETURN_IF_ERROR(
          RDMAD_CUDA_CALL(cuda_, cuModuleGetFunction, &kernels_[i], module, gpu::kKernelNames[i]));
    }
    return absl::OkStatus();
  }

  const GpuInfo& info() const override { return info_; }

  std::shared_ptr<void> Enter() const override {
    return std::make_shared<Primary::Scope>(*primary_);
  }

  absl::StatusOr<uint64_t> FreeBytes() const override {
    const Primary::Scope scope(*primary_);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemGetInfo, &free_bytes, &total_bytes));
    return free_bytes;
  }

  absl::StatusOr<std::unique_ptr<GpuMemory>> Allocate(uint64_t size_bytes) override {
    return AllocateShared(primary_, size_bytes);
  }

  absl::StatusOr<std::unique_ptr<GpuMemory>> Import(int fd, uint64_t size_bytes,
                                                    Access access) override {
    return ImportShared(primary_, fd, size_bytes, access);
  }

  absl::StatusOr<std::shared_ptr<std::byte>> AllocateScratch(uint64_t size_bytes,
                                                             Scratch where) override {
    const Primary::Scope scope(*primary_);
    if (where == Scratch::kOnDevice) {
      CUdeviceptr address = 0;
      RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuMemAlloc, &address, size_bytes));
      return Own(ToPointer(address),
                 [release = cuda_.cuMemFree](std::byte* data) { release(ToAddress(data)); });
    }
    void* data = nullptr;
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuMemHostAlloc, &data, size_bytes, CU_MEMHOSTALLOC_DEVICEMAP));
    return Own(static_cast<std::byte*>(data), cuda_.cuMemFreeHost);
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> pages, Access access) override {
    const Primary::Scope scope(*primary_);
    const unsigned flags = CU_MEMHOSTREGISTER_DEVICEMAP |
                           (access == Access::kReadOnly ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuMemHostRegister, pages.data(), pages.size(), flags));
    std::shared_ptr<void> pin = Own(pages.data(), cuda_.cuMemHostUnregister);
    CUdeviceptr address = 0;
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuMemHostGetDevicePointer, &address, pages.data(), 0));
    if (address == ToAddress(pages.data())) return pin;
    return Unavailable("this GPU has other addresses for host memory");
  }

  absl::Status CheckAddress(const void* address) const override {
    const Primary::Scope scope(*primary_);
    int mapped = 0;
    int ordinal = -1;
    auto questions =
        std::to_array({CU_POINTER_ATTRIBUTE_MAPPED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL});
    auto answers = std::to_array<void*>({&mapped, &ordinal});
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuPointerGetAttributes, questions.size(),
                                          questions.data(), answers.data(), ToAddress(address)));
    if (mapped == 0) {
      return InvalidArgument(
          "CUDA has no memory at its address; if the engine has freed its weights or is asleep, "
          "wake it first");
    }
    if (ordinal == info_.ordinal) return absl::OkStatus();
    return InvalidArgument("it is on CUDA device %d, not %d; give the right device", ordinal,
                           info_.ordinal);
  }

  absl::Status CheckStream(GpuStream stream) const override {
    const Primary::Scope scope(*primary_);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    RDMAD_RETURN_IF_ERROR(
        RDMAD_CUDA_CALL(cuda_, cuStreamIsCapturing, static_cast<CUstream>(stream), &capture));
    if (capture == CU_STREAM_CAPTURE_STATUS_NONE) return absl::OkStatus();
    return FailedPrecondition("its stream is recording a CUDA graph; do this outside the capture");
  }

  absl::StatusOr<std::shared_ptr<void>> NewStream() override {
    const Primary::Scope scope(*primary_);
    CUstream stream = nullptr;
    RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda_, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    return Own(stream, cuda_.cuStreamDestroy);
  }

  absl::Status StartCopy(std::byte* target, const std::byte* source, uint64_t size_bytes,
                         GpuStream stream) override {
    const Primary::Scope scope(*primary_);
    return RDMAD_CUDA_CALL(cuda_, cuMemcpyAsync, ToAddress(target), ToAddress(source), size_bytes,
                           static_cast<CUstream>(stream));
  }

  absl::Status StartKernel(gpu::Kernel kernel, const gpu::Launch& launch, uint32_t blocks,
                           GpuStream stream) override {
    const Primary::Scope scope(*primary_);
    gpu::Launch argument = launch;
    std::array<void*, 1> arguments = {&argument};
    return RDMAD_CUDA_CALL(cuda_, cuLaunchKernel, kernels_[static_cast<size_t>(kernel)], blocks, 1,
                           1, gpu::kBlockThreads, 1, 1, 0, static_cast<CUstream>(stream),
                           arguments.data(), nullptr);
  }

  absl::Status Wait(GpuStream stream) override {
    const Primary::Scope scope(*primary_);
    return RDMAD_CUDA_CALL(cuda_, cuStreamSynchronize, static_cast<CUstream>(stream));
  }

  absl::Status WaitForAllStreams() override {
    const Primary::Scope scope(*primary_);
    return RDMAD_CUDA_CALL(cuda_, cuCtxSynchronize);
  }

  // Some GPUs order RDMA writes by themselves. Where the driver has no flush call, submitting the
  // next work orders them.
  absl::Status FlushRdmaWrites() override {
    const int ordering =
        cuda_.Attribute(primary_->device(), CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
    if (ordering >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER) return absl::OkStatus();
    const int options = cuda_.Attribute(primary_->device(),
                                        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    if ((options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) == 0) return absl::OkStatus();
    const Primary::Scope scope(*primary_);
    return RDMAD_CUDA_CALL(cuda_, cuFlushGPUDirectRDMAWrites,
                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
  }

 private:
  // The result keeps the context alive, and calls `release` with the context current.
  template <typename T, typename Release>
  std::shared_ptr<T> Own(T* object, Release release) const {
    return {object, [primary = primary_, release](T* owned) {
              const Primary::Scope scope(*primary);
              release(owned);
            }};
  }

  const std::shared_ptr<const Primary> primary_;
  const Library& cuda_;
  const GpuInfo info_;
  std::shared_ptr<void> module_;
  std::array<CUfunction, gpu::kKernelNames.size()> kernels_ = {};
};

}  // namespace

absl::StatusOr<std::shared_ptr<GpuContext>> OpenContext(std::shared_ptr<const Library> library,
                                                        const GpuInfo& gpu) {
  RDMAD_ASSIGN_OR_RETURN(auto primary, Primary::Retain(std::move(library), gpu.ordinal));
  auto context = std::make_shared<Context>(std::move(primary), gpu);
  RDMAD_RETURN_IF_ERROR(
      WithContext(context->LoadKernel(),
                  absl::StrFormat("loading a kernel built with %s for compute capability "
                                  "8.0 and up, on one of %s",
                                  NameRelease(CUDA_VERSION), gpu.capability)));
  return context;
}

}  // namespace rdmad::cuda
