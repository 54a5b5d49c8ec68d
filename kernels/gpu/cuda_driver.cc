#include <array>
#include <fstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "common/status.h"
#include "kernels/gpu/cuda_context.h"

namespace rdmad {
namespace cuda {
namespace {

std::string FormatUuid(const CUuuid& uuid, absl::string_view name) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const size_t position : {20, 16, 12, 8}) text.insert(position, "-");
  return (absl::StrContains(name, " MIG ") ? "MIG-" : "GPU-") + text;
}

int FindNumaNode(const std::string& pci_address) {
  const std::string root = GetVariable("SYSFS_PATH");
  std::ifstream file(
      absl::StrCat(root.empty() ? "/sys" : root, "/bus/pci/devices/", pci_address, "/numa_node"));
  int node = -1;
  return file >> node ? node : -1;
}

absl::StatusOr<GpuInfo> Describe(const Library& cuda, int ordinal) {
  CUdevice device = 0;
  CUuuid uuid = {};
  std::array<char, 256> name = {};
  std::array<char, 32> pci_address = {};
  size_t memory_bytes = 0;
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda, cuDeviceGet, &device, ordinal));
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda, cuDeviceGetUuid_v2, &uuid, device));
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda, cuDeviceGetName, name.data(), name.size(), device));
  RDMAD_RETURN_IF_ERROR(
      RDMAD_CUDA_CALL(cuda, cuDeviceGetPCIBusId, pci_address.data(), pci_address.size(), device));
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(cuda, cuDeviceTotalMem, &memory_bytes, device));
  const auto ask = [&](CUdevice_attribute attribute) { return cuda.Attribute(device, attribute); };
  const std::string address = absl::AsciiStrToLower(pci_address.data());
  return GpuInfo{.uuid = FormatUuid(uuid, name.data()),
                 .ordinal = ordinal,
                 .name = name.data(),
                 .pci_address = address,
                 .memory_bytes = memory_bytes,
                 .capability = absl::StrCat(ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR), ".",
                                            ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)),
                 .numa_node = FindNumaNode(address),
                 .dma_buf = ask(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
                 .pins_read_only = ask(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) != 0,
                 .is_exclusive = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) != CU_COMPUTEMODE_DEFAULT};
}

class Driver final : public GpuDriver {
 public:
  Driver(std::shared_ptr<const Library> library, std::vector<GpuInfo> gpus)
      : library_(std::move(library)), gpus_(std::move(gpus)) {}

  std::string release() const override {
    int version = 0;
    library_->cuDriverGetVersion(&version);
    return NameRelease(version);
  }

  const std::vector<GpuInfo>& gpus() const override { return gpus_; }

  absl::StatusOr<std::shared_ptr<GpuContext>> Open(const GpuInfo& gpu, Use use) override {
    if (use == Use::kAsOwner) {
      CUdevice device = 0;
      RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library_, cuDeviceGet, &device, gpu.ordinal));
      RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library_, cuDevicePrimaryCtxSetFlags, device,
                                            CU_CTX_SCHED_BLOCKING_SYNC));
    }
    return OpenContext(library_, gpu);
  }

 private:
  const std::shared_ptr<const Library> library_;
  const std::vector<GpuInfo> gpus_;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::shared_ptr<GpuDriver>> GpuDriver::Load() {
  RDMAD_ASSIGN_OR_RETURN(auto library, cuda::Library::Load());
  int count = 0;
  RDMAD_RETURN_IF_ERROR(RDMAD_CUDA_CALL(*library, cuDeviceGetCount, &count));
  std::vector<GpuInfo> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    RDMAD_ASSIGN_OR_RETURN(gpus.emplace_back(), cuda::Describe(*library, ordinal));
  }
  return std::make_shared<cuda::Driver>(std::move(library), std::move(gpus));
}

}  // namespace rdmad
