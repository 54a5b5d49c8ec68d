#include "daemon/pull/replanning.h"

#include <map>
#include <utility>

#include "daemon/plan/documents.h"
#include "daemon/plan/piece_list.h"
#include "daemon/plan/replan.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::pull {
namespace {

// Nodes with the same plans have the same pieces, so only two of them are asked, in case one hangs.
constexpr int kAskedOfAKind = 2;
constexpr absl::Duration kListTimeout = absl::Seconds(5);
constexpr int kMaxListsOfNode = 1024;

}  // namespace

Replanning::Replanning(const Dependencies& deps, const FoundVersion& found, plan::PlanRef plan,
                       std::vector<bool> lost_ranks, Reply<plan::PlanRef> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      manifest_(found.manifest),
      plan_(std::move(plan)),
      lost_ranks_(std::move(lost_ranks)),
      done_(std::move(done)) {
  std::map<std::vector<uint64_t>, int> asked;
  for (const Relay& relay : found.relays) {
    if (++asked[relay.plans] > kAskedOfAKind) continue;
    const rpc::Peer peer =
        deps.IsSelf(relay.process) ? rpc::Peer() : rpc::Peer::Of(relay.process, relay.address);
    wire::Request request;
    request.mutable_list_pieces()->set_version_id(
        static_cast<uint64_t>(catalog::IdOf(found.version)));
    ++open_calls_;
    const auto on_listed = [this, peer](const absl::StatusOr<wire::Response>& response) {
      if (response.ok()) Download(peer, response->piece_lists());
      OnCallOver();
    };
    deps.peers.Call(peer, std::move(request), Then<wire::Response>(on_listed), kListTimeout);
  }
}

void Replanning::Download(const rpc::Peer& peer, const wire::PieceLists& lists) {
  if (lists.documents_size() > kMaxListsOfNode) return;
  for (const plan::ContentId& id : lists.documents()) {
    ++open_calls_;
    deps_.documents.Send(
        &plan::Documents::Get, id, peer,
        Then<plan::DocumentRef>([this](const absl::StatusOr<plan::DocumentRef>& list) {
          if (list.ok()) lists_.push_back(*list);
          OnCallOver();
        }));
  }
}

void Replanning::OnCallOver() {
  if (--open_calls_ > 0) return;
  const auto replan = [manifest = manifest_, plan = plan_, lost = lost_ranks_, lists = lists_,
                       workspace = deps_.workspace]() -> absl::StatusOr<plan::PlanRef> {
    RDMAD_ASSIGN_OR_RETURN(const auto room,
                           workspace.Reserve(plan::ReplanningBytes(*manifest, *plan, lists),
                                             "a plan from other nodes' copies"));
    return plan::Replan(*manifest, *plan, lost, plan::ReadPieceLists(*manifest, lists));
  };
  Offload(Work::kPlanning, replan, std::move(done_));
}

}  // namespace rdmad::pull
