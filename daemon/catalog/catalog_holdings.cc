// The part of the Catalog actor that reads holdings. Holdings are in topics, so they are fetched on
// demand.

#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/catalog/catalog.h"

namespace rdmad::catalog {
namespace {

// How long a node that has lost both the catalog and a holder waits for peers to name their copies.
constexpr absl::Duration kHoldingCallTimeout = absl::Seconds(1);

std::map<ModelKey, HoldingsByNode> ParseHoldings(const Entries& entries) {
  std::map<ModelKey, HoldingsByNode> holdings;
  for (const auto& [text, entry] : entries) {
    const auto parsed = ParseKey(text);
    const auto* key = std::get_if<HoldingKey>(&parsed);
    auto holding = Decode<wire::Holding>(&entry.value);
    if (key != nullptr && holding != nullptr && holding->node().node() == key->node) {
      holdings[key->model][key->node] = std::move(holding);
    }
  }
  return holdings;
}

std::string PrefixOfHoldings(const ModelKey& wanted) {
  if (wanted.name_space.empty()) return std::string(kHoldingTopics);
  if (wanted.model.empty()) return absl::StrCat(kHoldingTopics, wanted.name_space, "/");
  return HoldingTopic(wanted);
}

}  // namespace

void Catalog::List(const std::string& name_space, const std::string& model,
                   Reply<std::vector<ModelView>> reply) {
  const ModelKey first = {name_space, model};
  auto list = [this, first, reply = std::move(reply)](absl::StatusOr<Entries> found) mutable {
    // With nothing to go on, an empty list would be a guess.
    if (models_.empty() && !mirror_.connection().ok()) return reply(Health());
    std::map<ModelKey, HoldingsByNode> holdings;
    if (found.ok()) holdings = ParseHoldings(*found);
    std::vector<ModelView> views;
    for (auto it = models_.lower_bound(first); it != models_.end(); ++it) {
      const ModelKey& key = it->first;
      if (!first.name_space.empty() && key.name_space != first.name_space) break;
      if (key.group.empty() && (first.model.empty() || key.model == first.model)) {
        views.push_back(WithHoldings(ViewOf(key, found.ok()), std::move(holdings[key])));
      } else if (!first.name_space.empty() && !first.model.empty()) {
        break;
      }
    }
    reply(std::move(views));
  };
  AfterCatchUp(first, [this, first, then = Then<Entries>(std::move(list))](bool caught_up) mutable {
    if (!caught_up) return then(Unavailable("the catalog has not answered"));
    mirror_.Scan(PrefixOfHoldings(first), std::move(then));
  });
}

void Catalog::ReadHoldings(const ModelKey& key, Reply<ModelView> reply) {
  HoldingsReads& reads = holdings_reads_[key];
  reads.next.push_back(std::move(reply));
  if (reads.present.empty()) StartHoldingsRead(key);
}

void Catalog::StartHoldingsRead(const ModelKey& key) {
  HoldingsReads& reads = holdings_reads_.at(key);
  reads.present = std::exchange(reads.next, {});
  AfterCatchUp(key, [this, key](bool caught_up) {
    if (!caught_up) return AskPeersForHoldings(key);
    mirror_.Scan(HoldingTopic(key),
                 Then<Entries>([this, key](const absl::StatusOr<Entries>& found) {
                   if (!found.ok()) return AskPeersForHoldings(key);
                   EndHoldingsRead(key, std::move(ParseHoldings(*found)[key]), /*caught_up=*/true);
                 }));
  });
}

// Used when the catalog is unreachable, which is likely if the failed holder was also its host.
void Catalog::AskPeersForHoldings(const ModelKey& key) {
  wire::Request request;
  wire::Consult& consult = *request.mutable_consult();
  consult.set_name_space(key.name_space);
  consult.set_model(key.model);
  consult.set_only_own(true);
  const auto on_answers = [this, key](const std::vector<wire::Holding>& answers) {
    HoldingsByNode holdings;
    for (const wire::Holding& holding : answers) {
      if (!holding.has_node()) continue;
      holdings[holding.node().node()] = std::make_shared<wire::Holding>(holding);
    }
    EndHoldingsRead(key, std::move(holdings), /*caught_up=*/false);
  };
  std::vector<Reply<wire::Holding>> answers =
      Gather(members_->by_name.size(), IfOk<std::vector<wire::Holding>>(on_answers));
  for (size_t i = 0; const auto& [node, member] : members_->by_name) {
    Reply<wire::Response> reply(
        [answer = std::move(answers[i++])](const absl::StatusOr<wire::Response>& heard) mutable {
          answer(heard.ok() ? heard->knowledge().holding() : wire::Holding());
        });
    if (node == deps_.self.node()) continue;
    deps_.peers.Call(rpc::Peer::Of(member), request, std::move(reply), kHoldingCallTimeout);
  }
}

void Catalog::EndHoldingsRead(const ModelKey& key, HoldingsByNode holdings, bool caught_up) {
  const ModelView view = WithHoldings(ViewOf(key, caught_up), std::move(holdings));
  HoldingsReads& reads = holdings_reads_.at(key);
  for (Reply<ModelView>& reply : std::exchange(reads.present, {})) reply(view);
  if (!reads.next.empty()) return StartHoldingsRead(key);
  holdings_reads_.erase(key);
}

// This node's own holding is taken from local state, which is fresher than the store's copy.
ModelView Catalog::WithHoldings(ModelView view, HoldingsByNode holdings) const {
  const std::string& node = deps_.self.node();
  if (auto own =
          Decode<wire::Holding>(mirror_.FindMaintained(FormatKey(HoldingKey{view.key, node})))) {
    holdings[node] = std::move(own);
  } else {
    holdings.erase(node);
  }
  view.holdings = std::make_shared<HoldingsByNode>(std::move(holdings));
  return view;
}

}  // namespace rdmad::catalog
