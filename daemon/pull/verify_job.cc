#include "daemon/pull/verify_job.h"

#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "common/text.h"
#include "daemon/engine/tuning.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/planner.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::pull {
namespace {

// Few, so that a verification leaves the holders' workers free for transfers.
constexpr int kCallsInFlight = 8;

plan::DocumentRef SumByShard(const plan::Manifest& manifest, const plan::Plan& plan,
                             const std::vector<std::vector<uint64_t>>& by_piece) {
  absl::flat_hash_map<std::pair<size_t, uint64_t>, uint64_t> by_place;
  for (size_t i = 0; i < plan.pieces.size(); ++i) {
    const plan::Piece& piece = plan.pieces[i];
    auto digest = by_piece[i].begin();
    for (uint64_t offset = 0; const auto& [shard, box] : piece.cuts) {
      by_place[{i, offset}] = *digest++;
      const DType dtype = manifest.layout(piece.rank)->shards[shard].tensor.dtype;
      offset += RoundUp(ByteCount(dtype, box), kShardAlignmentBytes);
    }
  }
  v1::InstallPlan install;
  std::ignore = install.ParseFromString(plan.install->bytes);  // The planner serialised it.
  v1::Digests sums;
  while (sums.digests_size() < install.tensors_size()) sums.add_digests(0);
  *sums.mutable_missing() = install.missing();
  *sums.mutable_contents() = install.contents();
  for (const v1::InstallPlan::Copy& copy : install.copies()) {
    int shard = static_cast<int>(copy.shard());
    for (uint32_t i = 0; i <= copy.repeats(); ++i, shard = static_cast<int>(install.next(shard))) {
      sums.mutable_digests()->at(shard) +=
          by_place.at({copy.source(), copy.offset() + (i * copy.stride())});
    }
  }
  return std::make_shared<plan::Document>(sums.SerializeAsString());
}

}  // namespace

VerifyJob::VerifyJob(const Dependencies& deps, const VersionQuery& query,
                     const plan::ContentId& layout, Reply<v1::DigestResponse> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      subject_(query.Describe()),
      done_(std::move(done)) {
  deadline_ = After(query.timeout, [this, timeout = query.timeout] {
    const bool searching = search_ != nullptr && found_.manifest == nullptr;
    OnError(
        DeadlineExceeded("timed out after %s: %s", FormatSeconds(timeout),
                         searching ? search_->DescribeWait() : "its holders are still hashing it"));
  });
  deps.planner.Send(&plan::Planner::GetComparedLayout, layout,
                    IfOk<plan::LayoutRef>([this, query](const plan::LayoutRef& wants) {
                      wants_ = wants;
                      search_ = std::make_unique<VersionSearch>(
                          deps_, query,
                          IfOk<FoundVersion>(std::bind_front(&VerifyJob::MakePlan, this)));
                    }));
}

// No part counts as local, so that every wanted byte is in a piece.
void VerifyJob::MakePlan(FoundVersion found) {
  found_ = std::move(found);
  std::vector<plan::Reach> reach(found_.version.parts().size(), plan::Reach::kGone);
  for (int rank = 0; rank < found_.version.parts_size(); ++rank) {
    if (found_.members->Find(found_.HolderOf(rank)) != nullptr) reach[rank] = plan::Reach::kRemote;
  }
  deps_.planner.Send(&plan::Planner::GetPlan, found_.manifest, wants_, std::move(reach),
                     plan::Arrangements(), IfOk<plan::PlanRef>([this](plan::PlanRef plan) {
                       plan_ = std::move(plan);
                       digests_.resize(plan_->pieces.size());
                       AskHolders();
                     }));
}

void VerifyJob::AskHolders() {
  const std::vector<plan::Piece>& pieces = plan_->pieces;
  for (; open_calls_ < kCallsInFlight && next_piece_ < pieces.size(); ++open_calls_) {
    const size_t first = next_piece_;
    const int rank = pieces[first].rank;
    const wire::Process& holder = found_.HolderOf(rank);
    const wire::Member* member = found_.members->Find(holder);
    if (member == nullptr) {
      return OnError(
          Unavailable("node %s, which held it, is gone, and only a holder can vouch for it; pull "
                      "it and compare",
                      Quote(holder.node())));
    }
    wire::Request request;
    wire::Digest::Part& digest = *request.mutable_digest()->add_parts();
    digest.set_id(found_.version.parts(rank).id());
    while (next_piece_ < pieces.size() && pieces[next_piece_].rank == rank &&
           digest.pieces_size() < engine::kMaxPiecesInDigest) {
      pieces[next_piece_++].cuts.Write(*digest.add_pieces());
    }
    deps_.peers.Call(
        deps_.IsSelf(holder) ? rpc::Peer() : rpc::Peer::Of(*member), std::move(request),
        Then<wire::Response>(std::bind_front(&VerifyJob::OnAnswer, this, first, next_piece_)));
  }
  if (open_calls_ == 0) AddUp();
}

void VerifyJob::OnAnswer(size_t first, size_t end, const absl::StatusOr<wire::Response>& response) {
  const std::string holder = "node " + Quote(found_.HolderOf(plan_->pieces[first].rank).node());
  if (!response.ok()) return OnError(WithContext(response.status(), "asking " + holder));
  absl::Span<const uint64_t> digests = response->digests().checksums();
  for (size_t i = first; i < end; ++i) {
    const size_t cuts = plan_->pieces[i].cuts.size();
    if (digests.size() < cuts) return OnError(Unavailable("%s sent too few digests", holder));
    digests_[i].assign(digests.data(), digests.data() + cuts);
    digests = digests.subspan(cuts);
  }
  --open_calls_;
  AskHolders();
}

void VerifyJob::AddUp() {
  const auto answer = [this](const plan::DocumentRef& sums) {
    v1::DigestResponse response;
    response.set_run(found_.version.run());
    response.set_version(found_.version.number());
    response.set_digests(sums->id);
    done_(std::move(response));
  };
  Offload(
      Work::kPlanning,
      [manifest = found_.manifest, plan = plan_, digests = std::move(digests_),
       workspace = deps_.workspace]() -> absl::StatusOr<plan::DocumentRef> {
        RDMAD_ASSIGN_OR_RETURN(const auto room,
                               workspace.Reserve(plan::UnpackedBytes(*plan), "this check"));
        return SumByShard(*manifest, *plan, digests);
      },
      IfOk<plan::DocumentRef>([this, answer](plan::DocumentRef sums) {
        deps_.documents.Send(&plan::Documents::Add, std::move(sums),
                             IfOk<plan::DocumentRef>(answer));
      }));
}

void VerifyJob::OnError(const absl::Status& error) {
  ForgetCallbacks();
  done_(WithContext(error, "cannot check " + subject_));
}

}  // namespace rdmad::pull
