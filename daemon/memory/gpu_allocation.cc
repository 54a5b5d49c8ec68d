#include "daemon/memory/gpu_allocation.h"

#include <utility>

#include "common/text.h"
#include "daemon/gpu/gpus.h"

namespace rdmad::memory {

GpuAllocation::GpuAllocation(const Dependencies& deps, Arenas& arenas, Spec spec,
                             Reply<SegmentRef> done)
    : Activity(deps.memory.mailbox()),
      deps_(deps),
      arenas_(arenas),
      spec_(std::move(spec)),
      done_(std::move(done)) {
  spec_.size_bytes = RoundUp(spec_.size_bytes, kGpuPageBytes);
  if (arenas_.contains(spec_.gpu)) {
    Try(/*may_evict=*/true);
    return;
  }
  Offload(
      Work::kGpu, [gpus = deps.gpus, uuid = spec_.gpu] { return gpus->Find(uuid); },
      IfOk<GpuInfo>([this](const GpuInfo& info) {
        arenas_.try_emplace(spec_.gpu, gpu::GpuBudget(deps_.gpu_memory_bytes, info.memory_bytes));
        Try(/*may_evict=*/true);
      }));
}

void GpuAllocation::Try(bool may_evict) {
  Arena& arena = arenas_.at(spec_.gpu);
  if (SegmentRef spare = arena.TakeSpare(spec_.size_bytes, spec_.affinity)) {
    return done_(std::move(spare));
  }
  if (spec_.size_bytes <= arena.room_bytes()) return Create(arena);
  if (may_evict) {
    return deps_.make_room_on_gpu(spec_.gpu, spec_.size_bytes - arena.room_bytes(),
                                  Then<void>([this](const auto&) { Try(/*may_evict=*/false); }));
  }
  OnError(ResourceExhausted("%s more are needed, and %s of the %s budget is in use",
                            FormatBytes(spec_.size_bytes), FormatBytes(arena.lent_bytes()),
                            FormatBytes(arena.budget_bytes())));
}

void GpuAllocation::Create(Arena& arena) {
  auto create = [gpus = deps_.gpus, spec = spec_,
                 dropped =
                     arena.Reserve(spec_.size_bytes)]() mutable -> absl::StatusOr<SegmentRef> {
    RDMAD_ASSIGN_OR_RETURN(auto gpu, gpus->Open(spec.gpu));
    dropped.clear();  // Only now, or the context might go with them.
    return Segment::CreateOnGpu(spec.id, spec.size_bytes, std::move(gpu));
  };
  Offload(Work::kGpu, std::move(create),
          Then<SegmentRef>([this, &arena](absl::StatusOr<SegmentRef> segment) {
            if (segment.ok()) return done_(std::move(segment));
            arena.Release(spec_.size_bytes);
            OnError(segment.status());
          }));
}

void GpuAllocation::OnError(const absl::Status& error) {
  done_(ExplainGpuRefusal(WithContext(error, absl::StrFormat("%s on node %s", Printable(spec_.gpu),
                                                             Quote(deps_.node_name))))
            .ToError());
}

}  // namespace rdmad::memory
