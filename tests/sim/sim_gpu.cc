#include "tests/sim/sim_gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "tests/support/kernels_on_cpu.h"
#include "transports/segment.h"

namespace rdmad::test {
namespace {

struct PlainMemory {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  template <typename T>
  T Load(uint64_t address) const {
    T value;
    std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof(T));
    return value;
  }
  template <typename T>
  void Store(uint64_t address, const T& value) const {
    std::memcpy(reinterpret_cast<void*>(address), &value, sizeof(T));
  }
  // NOLINTEND(performance-no-int-to-ptr)
};

class SimMemory final : public GpuMemory {
 public:
  // `segment` is null if it was imported.
  SimMemory(std::shared_ptr<SimGpu> gpu, SegmentRef segment, Mapping mapping,
            std::shared_ptr<void> claim)
      : gpu_(std::move(gpu)),
        segment_(std::move(segment)),
        mapping_(std::move(mapping)),
        claim_(std::move(claim)) {}

  std::byte* data() const override { return segment_ ? segment_->data() : mapping_.data(); }
  absl::StatusOr<UniqueFd> Share() const override { return segment_->Share(Access::kReadWrite); }
  absl::StatusOr<int> DmaBuf() override { return segment_->fd(); }
  absl::Status AdmitPeer(const GpuInfo& /*peer*/) override {
    return gpu_->failed ? Unavailable("the simulated GPU has failed") : absl::OkStatus();
  }

 private:
  const std::shared_ptr<SimGpu> gpu_;
  const SegmentRef segment_;
  const Mapping mapping_;
  const std::shared_ptr<void> claim_;
};

class SimContext final : public GpuContext {
 public:
  SimContext(std::shared_ptr<SimGpu> gpu, bool is_daemons)
      : gpu_(std::move(gpu)), daemons_(is_daemons ? 1 : 0) {
    gpu_->daemon_contexts += daemons_;
  }
  SimContext(const SimContext&) = delete;
  SimContext& operator=(const SimContext&) = delete;
  ~SimContext() override { gpu_->daemon_contexts -= daemons_; }

  const GpuInfo& info() const override { return gpu_->info; }
  std::shared_ptr<void> Enter() const override { return nullptr; }

  absl::StatusOr<uint64_t> FreeBytes() const override {
    if (gpu_->failed) return Unavailable("the simulated GPU has failed");
    const uint64_t total_bytes = gpu_->info.memory_bytes;
    return total_bytes - std::min(total_bytes, gpu_->taken_bytes + gpu_->allocated_bytes);
  }

  absl::StatusOr<std::unique_ptr<GpuMemory>> Allocate(uint64_t size_bytes) override {
    RDMAD_ASSIGN_OR_RETURN(const uint64_t free_bytes, FreeBytes());
    if (size_bytes > free_bytes) return ResourceExhausted("the simulated GPU is full");
    RDMAD_ASSIGN_OR_RETURN(SegmentRef segment, Segment::Create(Segment::kUnlisted, size_bytes));
    gpu_->allocated_bytes += size_bytes;
    const auto give_back = [gpu = gpu_, size_bytes](void*) { gpu->allocated_bytes -= size_bytes; };
    return std::make_unique<SimMemory>(gpu_, std::move(segment), Mapping(),
                                       std::shared_ptr<void>(nullptr, give_back));
  }

  absl::StatusOr<std::unique_ptr<GpuMemory>> Import(int fd, uint64_t /*size_bytes*/,
                                                    Access access) override {
    RDMAD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(fd, access));
    return std::make_unique<SimMemory>(gpu_, nullptr, std::move(mapping), nullptr);
  }

  // Its pages are taken only as they are touched.
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateScratch(uint64_t size_bytes,
                                                             Scratch /*where*/) override {
    void* data = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return ErrnoError(errno, "mmap");
    return std::shared_ptr<std::byte>(
        static_cast<std::byte*>(data),
        [size_bytes](std::byte* start) { munmap(start, size_bytes); });
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> /*pages*/,
                                            Access /*access*/) override {
    return std::make_shared<char>();
  }
  absl::Status CheckAddress(const void* /*address*/) const override { return absl::OkStatus(); }
  absl::Status CheckStream(GpuStream /*stream*/) const override { return absl::OkStatus(); }
  absl::StatusOr<std::shared_ptr<void>> NewStream() override {
    RDMAD_RETURN_IF_ERROR(gpu_->before_new_stream());
    return std::make_shared<char>();
  }
  absl::Status FlushRdmaWrites() override { return absl::OkStatus(); }

  absl::Status StartCopy(std::byte* target, const std::byte* source, uint64_t size_bytes,
                         GpuStream /*stream*/) override {
    queued_.emplace_back([=, is_damaged = gpu_->damages_copies] {
      std::memcpy(target, source, size_bytes);
      if (is_damaged) *target = ~*target;
    });
    return absl::OkStatus();
  }

  absl::Status StartKernel(gpu::Kernel kernel, const gpu::Launch& launch, uint32_t blocks,
                           GpuStream /*stream*/) override {
    queued_.emplace_back([=] {
      PlainMemory memory;
      for (uint32_t block = 0; block < blocks; ++block)
        RunBlockOnCpu(kernel, memory, launch, block);
    });
    return absl::OkStatus();
  }

  absl::Status WaitForAllStreams() override { return Wait(nullptr); }
  absl::Status Wait(GpuStream /*stream*/) override {
    gpu_->daemon_waits += daemons_;
    const std::vector<std::function<void()>> queued = std::exchange(queued_, {});
    if (gpu_->failed) return Unavailable("the simulated GPU has failed");
    for (const std::function<void()>& work : queued) work();
    std::exchange(gpu_->during_next_wait, [] {})();
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<SimGpu> gpu_;
  const int daemons_;
  std::vector<std::function<void()>> queued_;
};

class SimDriver final : public GpuDriver {
 public:
  explicit SimDriver(SimGpus gpus) : gpus_(std::move(gpus)) {
    for (const std::shared_ptr<SimGpu>& gpu : gpus_) infos_.push_back(gpu->info);
  }

  std::string release() const override { return "simulated"; }
  const std::vector<GpuInfo>& gpus() const override { return infos_; }

  absl::StatusOr<std::shared_ptr<GpuContext>> Open(const GpuInfo& gpu, Use use) override {
    return std::make_shared<SimContext>(gpus_.at(gpu.ordinal), use == Use::kAsOwner);
  }

 private:
  const SimGpus gpus_;
  std::vector<GpuInfo> infos_;
};

}  // namespace

SimGpus NewSimGpus(const std::string& node, int count, uint64_t memory_bytes) {
  SimGpus gpus;
  for (int i = 0; i < count; ++i) {
    gpus.push_back(std::make_shared<SimGpu>(SimGpu{{.uuid = absl::StrCat("GPU-", node, "-", i),
                                                    .ordinal = i,
                                                    .name = "simulated",
                                                    .pci_address = absl::StrCat("gpu", i),
                                                    .memory_bytes = memory_bytes,
                                                    .dma_buf = true}}));
  }
  return gpus;
}

std::shared_ptr<GpuDriver> NewSimDriver(SimGpus gpus) {
  return std::make_shared<SimDriver>(std::move(gpus));
}

}  // namespace rdmad::test
