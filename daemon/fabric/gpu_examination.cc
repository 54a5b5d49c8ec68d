#include "daemon/fabric/gpu_examination.h"

#include <utility>

#include "common/text.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/gpus.h"
#include "daemon/gpu/shares.h"
#include "transports/discovery/sysfs.h"
#include "transports/gpu_probe.h"

namespace rdmad::fabric {
namespace {

using Report = v1::TestGpusResponse::Gpu;
using Ports = std::vector<std::shared_ptr<Port>>;

Report Examine(const Dependencies& deps, const GpuInfo& info, const Ports& ports) {
  Report report;
  report.set_uuid(info.uuid);
  report.set_name(Printable(info.name));
  report.set_pci_address(info.pci_address);
  report.set_capability(info.capability);
  report.set_budget_bytes(gpu::GpuBudget(deps.gpu_memory_bytes, info.memory_bytes));
  report.set_dma_buf(info.dma_buf);
  report.set_pins_read_only(info.pins_read_only);
  if (report.budget_bytes() == 0) return report;

  const absl::StatusOr<std::shared_ptr<Gpu>> gpu = deps.gpus->Open(info.uuid);
  const absl::Status verdict = gpu.ok() ? ProveGpu(*gpu) : gpu.status();
  if (!verdict.ok()) {
    *report.add_findings() = ToApi(ExplainGpuRefusal(verdict));
    return report;
  }
  report.set_usable(true);
  for (const std::shared_ptr<Port>& port : ports) {
    v1::TestGpusResponse::Path& path = *report.add_paths();
    const gpu::Rung rung = deps.gpus->ladder().Reexamine(port, *gpu);
    path.set_port(port->info().name);
    path.set_distance(
        gpu::Describe(deps.gpus->proximity().Distance(info.pci_address, port->info())));
    path.set_rung(rung.name());
    if (rung.finding) *path.add_findings() = ToApi(*rung.finding);
  }
  return report;
}

void ExamineEach(const Dependencies& deps, const Ports& ports, Reply<v1::TestGpusResponse> reply) {
  v1::TestGpusResponse response;
  response.set_peermem(Printable(FindPeermemModule()));
  const absl::StatusOr<std::shared_ptr<GpuDriver>> driver = deps.gpus->Driver();
  if (!driver.ok()) {
    response.set_no_driver(Printable(driver.status().message()));
    return reply(std::move(response));
  }
  response.set_driver((*driver)->release());
  const auto collect = [response](const std::vector<Report>& reports) mutable {
    response.mutable_gpus()->Add(reports.begin(), reports.end());
    return response;
  };
  const std::vector<GpuInfo>& gpus = (*driver)->gpus();
  std::vector<Reply<Report>> replies =
      Gather(gpus.size(), std::move(reply).From<std::vector<Report>>(collect));
  for (size_t i = 0; i < gpus.size(); ++i) {
    deps.runtime.Offload(Work::kGpu,
                         [deps, ports, info = gpus[i], done = std::move(replies[i])]() mutable {
                           if (!done.abandoned()) done(Examine(deps, info, ports));
                         });
  }
}

}  // namespace

void ExamineGpus(const Dependencies& deps, Ports ports, Reply<v1::TestGpusResponse> reply) {
  deps.runtime.Offload(Work::kGpu,
                       [deps, ports = std::move(ports), reply = std::move(reply)]() mutable {
                         ExamineEach(deps, ports, std::move(reply));
                       });
}

}  // namespace rdmad::fabric
