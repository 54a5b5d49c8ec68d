#include "daemon/relay/replanning.h"

#include <map>
#include <utility>

#include "daemon/network/peer_calls.h"
#include "daemon/planner/piece_list.h"
#include "daemon/planner/replan.h"
#include "daemon/store/documents.h"

namespace rdmad {
namespace {

// Nodes with the same plans have the same pieces. The second is asked in case the first hangs.
constexpr int kAskedOfAKind = 2;
constexpr absl::Duration kListTimeout = absl::Seconds(5);
constexpr int kMaxListsOfNode = 1024;

}  // namespace

Replanning::Replanning(const NodeContext& context, const FoundVersion& found, PlanRef plan,
                       std::vector<bool> lost_ranks, Reply<PlanRef> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      manifest_(found.manifest),
      plan_(std::move(plan)),
      lost_ranks_(std::move(lost_ranks)),
      done_(std::move(done)) {
  std::map<std::vector<uint64_t>, int> asked;
  for (const Relay& relay : found.relays) {
    if (++asked[relay.plans] > kAskedOfAKind) continue;
    const Peer peer =
        context.IsSelf(relay.process) ? Peer() : Peer::Of(relay.process, relay.address);
    wire::Request request;
    request.mutable_list_pieces()->set_version_id(static_cast<uint64_t>(IdOf(found.version)));
    ++open_calls_;
    const auto on_listed = [this, peer](const absl::StatusOr<wire::Response>& response) {
      if (response.ok()) Download(peer, response->piece_lists());
      OnCallOver();
    };
    CallPeer(context, peer, std::move(request), Then<wire::Response>(on_listed), kListTimeout);
  }
}

void Replanning::Download(const Peer& peer, const wire::PieceLists& lists) {
  if (lists.documents_size() > kMaxListsOfNode) return;
  for (const ContentId& id : lists.documents()) {
    ++open_calls_;
    context_.documents.Send(&Documents::Get, id, peer,
                            Then<DocumentRef>([this](const absl::StatusOr<DocumentRef>& list) {
                              if (list.ok()) lists_.push_back(*list);
                              OnCallOver();
                            }));
  }
}

void Replanning::OnCallOver() {
  if (--open_calls_ > 0) return;
  const auto replan = [manifest = manifest_, plan = plan_, lost = lost_ranks_, lists = lists_,
                       workspace = context_.workspace]() -> absl::StatusOr<PlanRef> {
    RDMAD_ASSIGN_OR_RETURN(const auto room,
                           workspace.Reserve(ReplanningBytes(*manifest, *plan, lists),
                                             "a plan from other nodes' copies"));
    return Replan(*manifest, *plan, lost, ReadPieceLists(*manifest, lists));
  };
  Offload(Work::kPlanning, replan, std::move(done_));
}

}  // namespace rdmad
