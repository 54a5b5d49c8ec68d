#include "daemon/pull/local_gather.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "daemon/pull/receiver.h"

namespace rdmad::pull {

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

void LocalGather::Start(SegmentRef segment) {
  segment_ = std::move(segment);
  CopyIfReady();
}

void LocalGather::CopyIfReady() {
  if (lease_ == nullptr || segment_ == nullptr) return;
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
    auto copy = [gpus = deps_.gpus, part, table = spec_.table, segment = segment_,
                 pieces = std::move(by_rank[part->index->rank])]() -> absl::StatusOr<bool> {
      for (const engine::StagedPiece* staged : pieces) {
        RDMAD_RETURN_IF_ERROR(
            parts::GatherPiece(*gpus, *part, *staged->piece, staged->In(segment)));
      }
      return true;
    };
    Offload(Work::kGpu, std::move(copy), std::move(replies[i++]));
  }
}

}  // namespace rdmad::pull
