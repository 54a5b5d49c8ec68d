#pragma once

// All that rdmad asks of the GPU's driver. Every call is thread-safe, may block, and leaves the
// calling thread's current context as it was. None waits for the whole device, but freeing may.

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
  std::string uuid;  // As nvidia-smi gives it. It is the one name that all processes agree on.
  int ordinal = 0;   // In this process.
  std::string name;
  std::string pci_address;
  uint64_t memory_bytes = 0;
  std::string capability;  // "9.0"
  int numa_node = -1;      // If the system says.
  bool dma_buf = false;
  bool pins_read_only = true;  // It can pin host memory that it may not write.
  bool is_exclusive = false;   // Its compute mode lets at most one process use it.
};

// Device memory that can be shared between processes. It keeps its context alive.
class GpuMemory {
 public:
  virtual ~GpuMemory() = default;

  // The CPU cannot follow this.
  virtual std::byte* data() const = 0;

  // For another process's Import.
  virtual absl::StatusOr<UniqueFd> Share() const = 0;

  // For NICs. It stays this object's, and all get the same: before release 570, the driver takes
  // room in the GPU's PCIe window (BAR1) for each dma-buf.
  virtual absl::StatusOr<int> DmaBuf() = 0;

  // Lets another GPU's kernels and copies reach it, if the two are linked.
  virtual absl::Status AdmitPeer(const GpuInfo& peer) = 0;
};

// A GPU's primary context, which is the one that torch and the CUDA runtime use, with our kernel.
class GpuContext {
 public:
  enum class Scratch : uint8_t { kOnDevice, kPinnedOnHost };

  virtual ~GpuContext() = default;

  virtual const GpuInfo& info() const = 0;

  // Makes this the thread's context while the result lives, for a library that calls CUDA itself.
  virtual std::shared_ptr<void> Enter() const = 0;

  // What no process has taken.
  virtual absl::StatusOr<uint64_t> FreeBytes() const = 0;

  virtual absl::StatusOr<std::unique_ptr<GpuMemory>> Allocate(uint64_t size_bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<GpuMemory>> Import(int fd, uint64_t size_bytes,
                                                            Access access) = 0;
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateScratch(uint64_t size_bytes,
                                                                     Scratch where) = 0;

  // Lets this GPU reach host memory, at the same addresses, while the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> pages, Access access) = 0;

  // These find, beforehand, what would make a kernel fault or be recorded instead of run.
  virtual absl::Status CheckAddress(const void* address) const = 0;
  virtual absl::Status CheckStream(GpuStream stream) const = 0;

  // One that does not wait for the default stream.
  virtual absl::StatusOr<std::shared_ptr<void>> NewStream() = 0;

  virtual absl::Status StartCopy(std::byte* target, const std::byte* source, uint64_t size_bytes,
                                 GpuStream stream) = 0;
  virtual absl::Status StartKernel(gpu::Kernel kernel, const gpu::Launch& launch, uint32_t blocks,
                                   GpuStream stream) = 0;
  virtual absl::Status Wait(GpuStream stream) = 0;
  virtual absl::Status WaitForAllStreams() = 0;  // Of this process.

  // Makes what NICs have finished writing to this GPU visible to its kernels and copies.
  virtual absl::Status FlushRdmaWrites() = 0;
};

class GpuDriver {
 public:
  enum class Use : uint8_t {
    kAsGuest,  // The context is the application's, and its settings are left alone.
    kAsOwner,  // Threads sleep while they wait for it, where CUDA would have them spin.
  };

  // Loads libcuda and lists the GPUs, but makes no context. An error says why there are none.
  static absl::StatusOr<std::shared_ptr<GpuDriver>> Load();

  virtual ~GpuDriver() = default;

  virtual std::string release() const = 0;               // "CUDA 13.0"
  virtual const std::vector<GpuInfo>& gpus() const = 0;  // By ordinal.

  virtual absl::StatusOr<std::shared_ptr<GpuContext>> Open(const GpuInfo& gpu, Use use) = 0;
};

}  // namespace rdmad
