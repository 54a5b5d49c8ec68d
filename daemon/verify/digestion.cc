#include "daemon/verify/digestion.h"

#include "absl/container/flat_hash_map.h"
#include "common/text.h"
#include "daemon/network/peer_calls.h"
#include "daemon/planner/planner.h"
#include "daemon/store/documents.h"
#include "daemon/verify/part_digests.h"

namespace rdmad {
namespace {

// Few, so that a check leaves the holders' workers free for transfers.
constexpr int kCallsInFlight = 8;

DocumentRef SumByShard(const Manifest& manifest, const Plan& plan,
                       const std::vector<std::vector<uint64_t>>& by_piece) {
  absl::flat_hash_map<std::pair<size_t, uint64_t>, uint64_t> by_place;
  for (size_t i = 0; i < plan.pieces.size(); ++i) {
    const Piece& piece = plan.pieces[i];
    auto digest = by_piece[i].begin();
    for (uint64_t offset = 0; const auto& [shard, box] : piece.cuts) {
      by_place[{i, offset}] = *digest++;
      const DType dtype = manifest.layout(piece.rank)->shards[shard].tensor.dtype;
      offset += RoundUp(ByteCount(dtype, box), kShardAlignmentBytes);
    }
  }
  v1::InstallPlan install;
  install.ParseFromString(plan.install->bytes);
  v1::Digests sums;
  sums.mutable_digests()->Resize(install.tensors_size(), 0);
  *sums.mutable_missing() = install.missing();
  *sums.mutable_contents() = install.contents();
  for (const v1::InstallPlan::Copy& copy : install.copies()) {
    int shard = static_cast<int>(copy.shard());
    for (uint32_t i = 0; i <= copy.repeats(); ++i, shard = static_cast<int>(install.next(shard))) {
      sums.mutable_digests()->at(shard) +=
          by_place.at({copy.source(), copy.offset() + (i * copy.stride())});
    }
  }
  return std::make_shared<Document>(sums.SerializeAsString());
}

}  // namespace

Digestion::Digestion(const NodeContext& context, const VersionQuery& query, const ContentId& layout,
                     Reply<v1::DigestResponse> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      subject_(query.Describe()),
      done_(std::move(done)) {
  deadline_ = After(query.timeout, [this, timeout = query.timeout] {
    const bool searching = search_ != nullptr && found_.manifest == nullptr;
    OnError(
        DeadlineExceeded("timed out after %s: %s", FormatSeconds(timeout),
                         searching ? search_->DescribeWait() : "its holders are still hashing it"));
  });
  context.planner.Send(
      &Planner::GetComparedLayout, layout, IfOk<LayoutRef>([this, query](const LayoutRef& wants) {
        wants_ = wants;
        search_ = std::make_unique<VersionSearch>(
            context_, query, IfOk<FoundVersion>(std::bind_front(&Digestion::MakePlan, this)));
      }));
}

// No part counts as local, so that all that is wanted comes in pieces.
void Digestion::MakePlan(FoundVersion found) {
  found_ = std::move(found);
  std::vector<Reach> reach(found_.version.parts().size(), Reach::kGone);
  for (int rank = 0; rank < found_.version.parts_size(); ++rank) {
    if (found_.members->Find(found_.HolderOf(rank)) != nullptr) reach[rank] = Reach::kRemote;
  }
  context_.planner.Send(&Planner::GetPlan, found_.manifest, wants_, std::move(reach),
                        IfOk<PlanRef>([this](PlanRef plan) {
                          plan_ = std::move(plan);
                          digests_.resize(plan_->pieces.size());
                          AskHolders();
                        }));
}

void Digestion::AskHolders() {
  const std::vector<Piece>& pieces = plan_->pieces;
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
    wire::Digest& digest = *request.mutable_digest();
    digest.set_part(found_.version.parts(rank).id());
    while (next_piece_ < pieces.size() && pieces[next_piece_].rank == rank &&
           digest.pieces_size() < kMaxPiecesInDigest) {
      pieces[next_piece_++].cuts.Write(*digest.add_pieces());
    }
    CallPeer(context_, context_.IsSelf(holder) ? Peer() : Peer::Of(*member), std::move(request),
             Then<wire::Response>(std::bind_front(&Digestion::OnAnswer, this, first, next_piece_)));
  }
  if (open_calls_ == 0) AddUp();
}

void Digestion::OnAnswer(size_t first, size_t end, const absl::StatusOr<wire::Response>& response) {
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

void Digestion::AddUp() {
  const auto answer = [this](const DocumentRef& sums) {
    v1::DigestResponse response;
    response.set_run(found_.version.run());
    response.set_version(found_.version.number());
    response.set_digests(sums->id);
    done_(std::move(response));
  };
  Offload(
      Work::kPlanning,
      [manifest = found_.manifest, plan = plan_, digests = std::move(digests_),
       workspace = context_.workspace]() -> absl::StatusOr<DocumentRef> {
        RDMAD_ASSIGN_OR_RETURN(const auto room,
                               workspace.Reserve(UnpackedBytes(*plan), "this check"));
        return SumByShard(*manifest, *plan, digests);
      },
      IfOk<DocumentRef>([this, answer](DocumentRef sums) {
        context_.documents.Send(&Documents::Add, std::move(sums), IfOk<DocumentRef>(answer));
      }));
}

void Digestion::OnError(const absl::Status& error) {
  ForgetCallbacks();
  done_(WithContext(error, "cannot check " + subject_));
}

}  // namespace rdmad
