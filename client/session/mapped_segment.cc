#include "client/session/mapped_segment.h"

#include "client/process/fork_safety.h"
#include "common/status.h"

namespace rdmad::session {

absl::StatusOr<MappingRef> MappedSegment::Make(const v1::MapResponse& described, int fd,
                                               Access access, Gpu* gpu) {
  // A forked child lacks the mapping, and may have put one of its own at that address.
  auto made = process::MakeSharedForThisProcess<MappedSegment>();
  if (described.gpu().empty()) {
    RDMAD_ASSIGN_OR_RETURN(made->on_host_, Mapping::Of(fd, access));
    made->size_bytes_ = made->on_host_.size_bytes();
    if (gpu != nullptr) made->pin_ = gpu->context().Pin(made->on_host_, access).value_or(nullptr);
    if (made->pin_ != nullptr) made->place_.gpu = gpu;
    return made;
  }
  if (gpu == nullptr || gpu->info().uuid != described.gpu()) {
    return Internal("the daemon lent a segment on a GPU that was not asked for");
  }
  auto imported = gpu->context().Import(fd, described.size_bytes(), access);
  RDMAD_RETURN_IF_ERROR(
      WithAdvice(WithContext(imported.status(), "mapping the daemon's GPU memory"),
                 "To go through host memory, give the daemon --gpu-memory 0"));
  made->on_gpu_ = *std::move(imported);
  made->size_bytes_ = described.size_bytes();
  made->place_ = {.gpu = gpu, .on_host = false};
  return made;
}

}  // namespace rdmad::session
