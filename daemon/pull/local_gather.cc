#include "daemon/pull/local_gather.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "daemon/pull/receiver.h"

namespace rdmad::pull {
namespace {

// The part's GPU copies the pieces that it has to any target that it can reach. The other pieces go
// through the two buffers' homes.
absl::Status GatherFrom(gpu::Gpus& gpus, const parts::Part& part,
                        const std::vector<const engine::StagedPiece*>& pieces,
                        memory::Buffer& buffer) {
  const memory::Extents from = part.buffer->Hold();
  const memory::Extents to = buffer.Hold();
  gpu::SliceBatch sent;
  gpu::SliceBatch uploaded;
  std::vector<Slice> only_on_gpu;
  for (const engine::StagedPiece* staged : pieces) {
    const Slice target = staged->In(to);
    const Slice at_home = staged->In(to.home);
    RDMAD_ASSIGN_OR_RETURN(const bool is_sent,
                           GatherOnGpu(gpus, part, from, *staged->piece, target, sent));
    if (!is_sent) RDMAD_RETURN_IF_ERROR(GatherAtHome(part, staged->piece->cuts, at_home));
    if (target.segment == to.home) continue;
    is_sent ? only_on_gpu.push_back(target) : uploaded.copies.push_back({at_home, target});
  }
  if (!sent.empty()) RDMAD_RETURN_IF_ERROR(Run(gpus, *from.on_gpu->gpu(), sent).status());
  if (!uploaded.empty()) RDMAD_RETURN_IF_ERROR(Run(gpus, *to.on_gpu->gpu(), uploaded).status());
  for (const Slice& slice : only_on_gpu) buffer.MarkOnlyOnGpu(slice.offset_bytes, slice.size_bytes);
  return absl::OkStatus();
}

}  // namespace

LocalGather::LocalGather(const Dependencies& deps, Spec spec, Reply<void> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      spec_(std::move(spec)),
      done_(std::move(done)) {
  std::set<uint64_t> parts;
  for (const engine::StagedPiece* staged : spec_.pieces) {
    parts.insert(spec_.found->version.parts(staged->piece->rank).id());
  }
  deps.versions.Send(&parts::Versions::Grant, std::vector(parts.begin(), parts.end()),
                     parts::LeaseTerms{.holder = "a copy from a GPU"},
                     IfOk<parts::LeaseRef>([this](parts::LeaseRef lease) {
                       lease_ = std::move(lease);
                       CopyIfReady();
                     }));
}

void LocalGather::Start(memory::BufferRef buffer) {
  buffer_ = std::move(buffer);
  CopyIfReady();
}

void LocalGather::CopyIfReady() {
  if (lease_ == nullptr || buffer_ == nullptr) return;
  std::map<int, std::vector<const engine::StagedPiece*>> by_rank;
  for (const engine::StagedPiece* staged : spec_.pieces)
    by_rank[staged->piece->rank].push_back(staged);

  std::vector<Reply<bool>> replies =
      Gather(lease_->parts.size(), IfOk<std::vector<bool>>([this](const auto&) {
               for (engine::StagedPiece* staged : spec_.pieces) {
                 staged->transport = kSameNode;
                 staged->state = engine::StagedPiece::State::kArrived;
               }
               lease_.reset();
               done_(absl::OkStatus());
             }));
  for (size_t i = 0; const parts::PartRef& part : lease_->parts) {
    auto copy = [gpus = deps_.gpus, part, table = spec_.table, buffer = buffer_,
                 pieces = std::move(by_rank[part->index->rank])]() -> absl::StatusOr<bool> {
      RDMAD_RETURN_IF_ERROR(GatherFrom(*gpus, *part, pieces, *buffer));
      return true;
    };
    Offload(Work::kGpu, std::move(copy), std::move(replies[i++]));
  }
}

}  // namespace rdmad::pull
