#include "client/session/mapped_segment.h"

#include "absl/strings/str_cat.h"
#include "client/process/fork_safety.h"
#include "common/page_tables.h"
#include "common/status.h"

namespace rdmad::session {

absl::StatusOr<MappingRef> MappedSegment::Make(const v1::MapResponse& described, int fd,
                                               Access access, Gpu* gpu) {
  // A forked child must not unmap: it lacks this mapping, and may have its own at that address.
  auto made = process::MakeSharedForThisProcess<MappedSegment>();
  made->gpu_ = gpu;
  if (!described.gpu().empty()) {
    if (gpu == nullptr || gpu->info().uuid != described.gpu()) {
      return Internal("the daemon lent a segment on a GPU that was not asked for");
    }
    auto imported = gpu->context().Import(fd, described.size_bytes(), access);
    if (!imported.ok()) return absl::UnimplementedError(imported.status().message());
    made->on_gpu_ = *std::move(imported);
    made->bytes_ = {made->on_gpu_->data(), described.size_bytes()};
    return made;
  }
  if (gpu == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(made->plain_, Mapping::Of(fd, access));
  } else {
    RDMAD_ASSIGN_OR_RETURN(made->pinned_, PinnedMapping::Make(fd, access, gpu->context()));
  }
  const Mapping& mapping = gpu == nullptr ? made->plain_ : made->pinned_->mapping();
  made->bytes_ = {mapping.data(), mapping.size_bytes()};
  return made;
}

tensors::Place MappedSegment::Reach(uint64_t offset_bytes, uint64_t size_bytes,
                                    std::string& host_staging) const {
  if (pinned_ == nullptr) return {.gpu = gpu_, .on_host = on_gpu_ == nullptr};
  const absl::Status pinned = pinned_->Pin(offset_bytes, size_bytes);
  if (pinned.ok()) return {.gpu = gpu_};
  host_staging = absl::StrCat(
      "host memory cannot be pinned for the GPU, so it takes one more copy: ", pinned.message(),
      ". Look in dmesg for why the driver refuses to pin shared memory. [gpu-unpinned]");
  return {};
}

void MappedSegment::PrepareLike(const MappedSegment& predecessor, Access access,
                                absl::FunctionRef<bool()> is_wanted) const {
  if (pinned_ == nullptr) return FillPageTables(bytes_, access, is_wanted);
  for (const uint64_t chunk : predecessor.pinned_->ListPinned()) {
    if (chunk >= bytes_.size() || !is_wanted() || !pinned_->Pin(chunk, 1).ok()) return;
  }
}

std::string ExplainUnshared(const absl::Status& error) {
  return absl::StrCat("this process cannot map the daemon's GPU memory: ", error.message(),
                      ". If that lasts, check that the two have the same libcuda, or give the "
                      "daemon --gpu-memory 0. [gpu-unshared]");
}

}  // namespace rdmad::session
