#include "daemon/fabric/hardware_check.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/gpu/gpus.h"

namespace rdmad::fabric {
namespace {

// A look that fails is cheap, and a job may be waiting for this node.
constexpr absl::Duration kGpuSearchInterval = absl::Seconds(1);

// Starts the driver but makes no context, so it takes no GPU memory. It blocks.
absl::Status FindUsableGpu(gpu::Gpus& gpus) {
  RDMAD_ASSIGN_OR_RETURN(const auto driver, gpus.Driver());
  if (driver->gpus().empty()) {
    return Diagnose(Problem::kGpuUnavailable, NotFound("the NVIDIA driver lists none"));
  }
  if (std::ranges::all_of(driver->gpus(), &GpuInfo::is_exclusive)) {
    return Diagnose(Problem::kGpuExclusive,
                    FailedPrecondition("the compute mode of each admits no second process"));
  }
  return absl::OkStatus();
}

std::string ExplainNoGpu(const absl::Status& cause) {
  // A driver that has started once may not look at the machine again.
  return absl::StrCat(
      "a GPU is required (see --require), but none can be used: ", Finding::Of(cause).ToString(),
      " If this message remains after that, restart rdmad.");
}

// Names one port's fault. `rdmactl devices` has the others'.
std::string ExplainNoRdma(const LocalPorts& ports) {
  constexpr const char* kLack = "RDMA is required (see --require), but no RDMA port works";
  std::vector<const LocalPort*> failed;
  for (const LocalPort& port : ports) {
    if (DrivesNics(port.transport) && !port.verdict.ok()) failed.push_back(&port);
  }
  if (failed.empty()) return absl::StrCat(kLack, ". Run `rdmactl doctor`.");

  // A port that the user left out is the cause only if all were left out.
  std::ranges::stable_partition(failed, [](const LocalPort* port) {
    return Finding::Of(port->verdict).problem != Problem::kDeviceExcluded;
  });
  const LocalPort& port = *failed.front();
  const std::string which = port.info.name == port.transport ? "" : port.info.name + ": ";
  return absl::StrCat(kLack, ": ", which, Finding::Of(port.verdict).ToString());
}

}  // namespace

bool DrivesNics(const std::string& transport) {
  return transport == "verbs" || transport == "libfabric";
}

bool HasRdma(const LocalPorts& ports) {
  return std::ranges::any_of(
      ports, [](const LocalPort& local) { return local.info.rdma && local.port != nullptr; });
}

HardwareCheck::HardwareCheck(const Dependencies& deps)
    : Activity(deps.fabric.mailbox()), deps_(deps) {
  if (!deps_.required.gpu) return;
  gpu_lack_ = "waiting for the NVIDIA driver to list the GPUs";
  LookForGpu();
}

void HardwareCheck::LookForGpu() {
  const auto on_answer = [this](const absl::Status& found) {
    if (found.ok()) {
      gpu_lack_.clear();
      return LogInfo("found the GPU that --require asks for");
    }
    const std::string lack = Printable(ExplainNoGpu(found));
    if (std::exchange(gpu_lack_, lack) != lack) LogWarning("not ready: %s", lack);
    next_look_ = After(kGpuSearchInterval, [this] { LookForGpu(); });
  };
  Offload(Work::kGpu, [gpus = deps_.gpus] { return FindUsableGpu(*gpus); }, Then<void>(on_answer));
}

void HardwareCheck::OnPortsChanged(const LocalPorts& ports) {
  if (!deps_.required.rdma) return;
  const std::string lack = HasRdma(ports) ? "" : Printable(ExplainNoRdma(ports));
  if (std::exchange(rdma_lack_, lack) == lack) return;
  lack.empty() ? LogInfo("found the RDMA port that --require asks for")
               : LogWarning("not ready: %s", lack);
}

std::string HardwareCheck::ExplainLack() const {
  const bool lacks_both = !rdma_lack_.empty() && !gpu_lack_.empty();
  return absl::StrCat(rdma_lack_, lacks_both ? " Also, " : "", gpu_lack_);
}

}  // namespace rdmad::fabric
