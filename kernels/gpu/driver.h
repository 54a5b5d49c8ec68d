#pragma once

// Everything that rdmad needs from the GPU's driver. Every call is thread-safe, may block, and
// leaves the thread's current context unchanged. Only WaitForAllStreams and freeing memory may wait
// for the whole device.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/mapping.h"
#include "common/unique_fd.h"
#include "kernels/gpu/table.h"

namespace rdmad {

using GpuStream = void*;  // A CUstream or a cudaStream_t. Null is the default stream.

inline constexpr absl::string_view kCudaForkAdvice =
    "CUDA does not survive a fork: start this process with spawn or exec, or fork before the "
    "parent first uses CUDA";

struct GpuInfo {
  std::string uuid;  // As nvidia-smi shows it. Unlike the ordinal, it is the same in all processes.
  int ordinal = 0;   // In this process.
  std::string name;
  std::string pci_address;
  uint64_t memory_bytes = 0;
  std::string capability;  // "9.0"
  int numa_node = -1;      // -1 if unknown.
  bool dma_buf = false;
  bool pins_read_only = true;  // It can pin host memory that is mapped read-only.
  bool is_exclusive = false;   // Its compute mode lets at most one process use it.
};

// Device memory that can be shared between processes. It keeps its context alive.
class GpuMemory {
 public:
  virtual ~GpuMemory() = default;

  // A device address, which the CPU cannot access.
  virtual std::byte* data() const = 0;

  // Returns a descriptor for another process's GpuContext::Import.
  virtual absl::StatusOr<UniqueFd> Share() const = 0;

  // Returns a dma-buf descriptor for NICs, which this object keeps owning. All callers share one,
  // because drivers before release 570 use room in the GPU's PCIe window (BAR1) for each dma-buf.
  virtual absl::StatusOr<int> DmaBuf() = 0;

  // Lets another GPU's kernels and copies access this memory. Fails if the GPUs are not linked.
  virtual absl::Status AdmitPeer(const GpuInfo& peer) = 0;
};

// A GPU's primary context, which torch and the CUDA runtime also use, with our kernels loaded.
class GpuContext {
 public:
  enum class Scratch : uint8_t { kOnDevice, kPinnedOnHost };

  virtual ~GpuContext() = default;

  virtual const GpuInfo& info() const = 0;

  // Makes this the thread's context while the result lives, for a library that calls CUDA itself.
  virtual std::shared_ptr<void> Enter() const = 0;

  // Returns the GPU's free memory, across all processes.
  virtual absl::StatusOr<uint64_t> FreeBytes() const = 0;

  virtual absl::StatusOr<std::unique_ptr<GpuMemory>> Allocate(uint64_t size_bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<GpuMemory>> Import(int fd, uint64_t size_bytes,
                                                            Access access) = 0;
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateScratch(uint64_t size_bytes,
                                                                     Scratch where) = 0;

  // Lets this GPU reach host memory, at the same addresses, while the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> pages, Access access) = 0;

  // Checks that `address` is mapped memory of this GPU, so that a kernel will not fault on it.
  virtual absl::Status CheckAddress(const void* address) const = 0;

  // Checks that `stream` is not capturing a CUDA graph, which would record our work and not run it.
  virtual absl::Status CheckStream(GpuStream stream) const = 0;

  // Creates a stream that does not synchronise with the default stream.
  virtual absl::StatusOr<std::shared_ptr<void>> NewStream() = 0;

  virtual absl::Status StartCopy(std::byte* target, const std::byte* source, uint64_t size_bytes,
                                 GpuStream stream) = 0;
  virtual absl::Status StartKernel(gpu::Kernel kernel, const gpu::Launch& launch, uint32_t blocks,
                                   GpuStream stream) = 0;
  virtual absl::Status Wait(GpuStream stream) = 0;
  virtual absl::Status WaitForAllStreams() = 0;  // Only this process's streams.

  // Makes what NICs have finished writing to this GPU visible to its kernels and copies.
  virtual absl::Status FlushRdmaWrites() = 0;
};

class GpuDriver {
 public:
  enum class Use : uint8_t {
    kAsGuest,  // The application owns the context, so its settings are left alone.
    kAsOwner,  // Makes waiting threads sleep, instead of CUDA's default of spinning.
  };

  // Loads libcuda and lists the GPUs, but creates no context. An error says why there is no GPU.
  static absl::StatusOr<std::shared_ptr<GpuDriver>> Load();

  virtual ~GpuDriver() = default;

  virtual std::string release() const = 0;               // "CUDA 13.0"
  virtual const std::vector<GpuInfo>& gpus() const = 0;  // By ordinal.

  virtual absl::StatusOr<std::shared_ptr<GpuContext>> Open(const GpuInfo& gpu, Use use) = 0;
};

}  // namespace rdmad
