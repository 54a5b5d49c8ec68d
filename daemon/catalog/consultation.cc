#include "daemon/catalog/consultation.h"

#include <set>
#include <utility>

#include "common/text.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::catalog {
namespace {

// A new trainer could be on any node. Asking a few other nodes shows that the outage is not ours
// alone.
constexpr size_t kBystandersAsked = 4;

// Above the time that a peer takes to give up on the catalog.
constexpr absl::Duration kConsultTimeout = absl::Seconds(3);

std::set<std::string> ListTrainerNodes(const ModelView& view) {
  std::set<std::string> nodes;
  for (const auto& [node, roster] : view.rosters->of_trainers) {
    if (!roster->trainers().empty()) nodes.insert(node);
  }
  if (view.record->versions().empty()) return nodes;
  for (const wire::Process& holder : view.record->versions().rbegin()->holders()) {
    if (view.members->Find(holder) != nullptr) nodes.insert(holder.node());
  }
  return nodes;
}

struct Consultation {
  void OnAnswer(const std::string& node, absl::StatusOr<wire::Response> response) {
    --open_calls;
    if (response.ok()) {
      const wire::Knowledge& heard = hearing.answers.emplace_back(response->knowledge());
      if (heard.confirmed()) return reply(hearing);
      silent_trainers.erase(node);
      if (silent_bystanders.contains(node)) silent_bystanders.clear();
    }
    Conclude();
  }

  // Waits for every call, since the last node to answer may be the only one with the catalog.
  void Conclude() {
    if (open_calls > 0) return;
    const std::set<std::string>& silent =
        silent_trainers.empty() ? silent_bystanders : silent_trainers;
    std::vector<std::string> names;
    names.reserve(silent.size());
    for (const std::string& node : silent) names.push_back(Quote(node));
    if (!names.empty()) hearing.doubt = Unavailable("node %s cannot be asked", ListSome(names));
    reply(hearing);
  }

  std::set<std::string> silent_trainers;    // All must answer.
  std::set<std::string> silent_bystanders;  // At least one must answer.
  size_t open_calls = 0;
  Hearing hearing;
  Reply<Hearing> reply;
};

}  // namespace

void ConsultPeers(const Dependencies& deps, const Activity& owner, const ModelView& view,
                  uint64_t catalog_host, Reply<Hearing> reply) {
  const auto consultation = std::make_shared<Consultation>();
  consultation->reply = std::move(reply);
  const std::set<std::string> trainer_nodes = ListTrainerNodes(view);
  std::vector<const wire::Member*> asked;
  std::vector<const wire::Member*> bystanders;
  for (const auto* members : {&view.members->by_name, &view.members->strays}) {
    for (const auto& [node, member] : *members) {
      if (node == deps.self.node()) continue;
      if (trainer_nodes.contains(node)) {
        consultation->silent_trainers.insert(node);
        asked.push_back(&member);
      } else if (member.process().incarnation() != catalog_host) {
        bystanders.push_back(&member);
      }
    }
  }
  while (!bystanders.empty() && consultation->silent_bystanders.size() < kBystandersAsked) {
    std::swap(bystanders[owner.runtime().Random() % bystanders.size()], bystanders.back());
    consultation->silent_bystanders.insert(bystanders.back()->process().node());
    asked.push_back(bystanders.back());
    bystanders.pop_back();
  }

  consultation->open_calls = asked.size();
  for (const wire::Member* member : asked) {
    wire::Request request;
    request.mutable_consult()->set_name_space(view.key.name_space);
    request.mutable_consult()->set_model(view.key.model);
    // Any incarnation of the node may answer.
    deps.peers.Call(rpc::Peer{member->process().node(), member->address()}, std::move(request),
                    owner.Then<wire::Response>(std::bind_front(
                        &Consultation::OnAnswer, consultation, member->process().node())),
                    kConsultTimeout);
  }
  consultation->Conclude();
}

}  // namespace rdmad::catalog
