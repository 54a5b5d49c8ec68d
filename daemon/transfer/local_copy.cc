#include "daemon/transfer/local_copy.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "daemon/gpu/movement.h"

namespace rdmad {

LocalCopy::LocalCopy(const NodeContext& context, Spec spec, Reply<void> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      spec_(std::move(spec)),
      done_(std::move(done)) {
  std::set<uint64_t> parts;
  for (const StagedPiece* staged : spec_.pieces) {
    parts.insert(spec_.found->version.parts(staged->piece->rank).id());
  }
  context.versions.Send(&Versions::Grant, std::vector(parts.begin(), parts.end()),
                        LeaseTerms{.holder = "a copy from a GPU"},
                        IfOk<LeaseRef>([this](LeaseRef lease) {
                          lease_ = std::move(lease);
                          CopyIfReady();
                        }));
}

void LocalCopy::Start(SegmentRef segment) {
  segment_ = std::move(segment);
  CopyIfReady();
}

void LocalCopy::CopyIfReady() {
  if (lease_ == nullptr || segment_ == nullptr) return;
  std::map<int, std::vector<StagedPiece>> by_rank;
  for (const StagedPiece* staged : spec_.pieces) by_rank[staged->piece->rank].push_back(*staged);

  std::vector<Reply<bool>> replies =
      Gather(lease_->parts.size(), IfOk<std::vector<bool>>([this](const auto&) {
               for (StagedPiece* staged : spec_.pieces) staged->transport = kSameNode;
               lease_.reset();
               done_(absl::OkStatus());
             }));
  for (size_t i = 0; const PartRef& part : lease_->parts) {
    auto copy = [gpus = context_.gpus, part, plan = spec_.plan, segment = segment_,
                 pieces = std::move(by_rank[part->index->rank])]() -> absl::StatusOr<bool> {
      for (const StagedPiece& staged : pieces) {
        RDMAD_RETURN_IF_ERROR(GatherPiece(*gpus, *part->index, part->segment, staged.piece->cuts,
                                          staged.In(segment)));
      }
      return true;
    };
    Offload(Work::kGpu, std::move(copy), std::move(replies[i++]));
  }
}

}  // namespace rdmad
