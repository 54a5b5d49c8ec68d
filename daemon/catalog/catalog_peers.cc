// The part of the Catalog actor that calls peers directly, when this node or the peer is cut off
// from the catalog.

#include <algorithm>
#include <tuple>
#include <utility>

#include "daemon/catalog/catalog.h"

namespace rdmad::catalog {

void Catalog::Inquire(const ModelKey& key, Reply<ModelView> reply) {
  AfterCatchUp(key, [this, key, reply = std::move(reply)](bool caught_up) mutable {
    // A group decides through the catalog, so it has no use for what peers say.
    if (caught_up || !key.group.empty())
      return SeekNewest(ViewOf(key, caught_up), std::move(reply));
    ConsultPeers(deps_, *this, ViewOf(key), mirror_.host_incarnation(),
                 Then<Hearing>([this, key, reply = std::move(reply)](const auto& hearing) mutable {
                   hearing.ok() ? OnHeard(key, *hearing, std::move(reply))
                                : reply(hearing.status());
                 }));
  });
}

void Catalog::OnHeard(const ModelKey& key, const Hearing& hearing, Reply<ModelView> reply) {
  const auto is_news = [&](const wire::Knowledge& heard) {
    const ModelRecord known = ViewOf(key).record;
    return IsWellFormed(heard.record()) &&
           std::pair(heard.record().last_sequence(), heard.record().revision()) >
               std::pair(known->last_sequence(), known->revision());
  };
  for (const wire::Knowledge& heard : hearing.answers) {
    // A mirror that is only slow is left to catch up, so that its records never go backwards.
    if (mirror_.connection().ok() || !is_news(heard)) continue;
    ModelAt(key).view.record = removals_.Amend(std::make_shared<wire::Model>(heard.record()));
    ++serial_;
    PublishModels({key});
  }

  ModelView view = ViewOf(key, /*caught_up=*/false);
  // A confirmed peer that is behind this node disagrees too: the catalog forgets a model some time
  // after its removal.
  const auto disagrees = [&](const wire::Knowledge& heard) {
    return is_news(heard) ||
           (heard.confirmed() && heard.record().last_sequence() != view.record->last_sequence());
  };
  const bool has_ever_joined = mirror_.session_id() != 0;
  view.confirmed =
      has_ever_joined && hearing.doubt.ok() && std::ranges::none_of(hearing.answers, disagrees);
  if (!hearing.doubt.ok()) {
    view.catalog = Unavailable("%s, and %s", hearing.doubt.message(), ExplainDoubt(view));
  } else if (!view.confirmed) {
    view.catalog = Unavailable("%s", ExplainDoubt(view));
  }
  RostersByNode rosters = view.rosters->all;
  for (const wire::Knowledge& heard : hearing.answers) {
    if (!heard.confirmed()) continue;
    std::erase_if(rosters, [this](const auto& of) { return of.first != deps_.self.node(); });
    for (const wire::Roster& roster : heard.rosters()) {
      rosters.try_emplace(roster.node().node(), std::make_shared<wire::Roster>(roster));
    }
  }
  view.rosters = std::make_shared<Rosters>(std::move(rosters));
  SeekNewest(std::move(view), std::move(reply));
}

void Catalog::SeekNewest(ModelView view, Reply<ModelView> reply) {
  const wire::Model& record = view.model();
  const auto is_listed = std::bind_front(&Members::IsListed, members_.get());
  if (record.versions().empty() ||
      std::ranges::all_of(record.versions().rbegin()->holders(), is_listed)) {
    return reply(std::move(view));
  }
  const ModelKey model = {view.key.name_space, view.key.model};
  const wire::Version& newest = *record.versions().rbegin();  // The view keeps it alive.
  strays_.Seek(model, newest,
               Then<void>([this, model, view = std::move(view),
                           reply = std::move(reply)](const absl::Status&) mutable {
                 view.members = members_;
                 strays_.AddRosters(model, view.rosters);
                 reply(std::move(view));
               }));
}

void Catalog::Seek(const ModelKey& key, const wire::Version& version, Reply<void> reply) {
  strays_.Seek(key, version, std::move(reply));
}

void Catalog::AnswerPeer(const wire::Process& /*from*/, const wire::Consult& request,
                         Reply<wire::Response> reply) {
  auto answer = [this, request, reply = std::move(reply)](bool caught_up) mutable {
    const ModelView view = ViewOf({request.name_space(), request.model()}, caught_up);
    wire::Response response;
    wire::Knowledge& knowledge = *response.mutable_knowledge();
    knowledge.set_confirmed(view.confirmed);
    if (!request.only_own()) *knowledge.mutable_record() = *view.record;
    for (const auto& [node, roster] : view.rosters->all) {
      if (!request.only_own() || node == deps_.self.node()) *knowledge.add_rosters() = *roster;
    }
    const std::string* holding =
        mirror_.FindMaintained(FormatKey(HoldingKey{view.key, deps_.self.node()}));
    if (request.only_own() && holding != nullptr) {
      std::ignore = knowledge.mutable_holding()->ParseFromString(*holding);  // This node wrote it.
    }
    reply(std::move(response));
  };
  request.only_own() ? answer(/*caught_up=*/false) : AfterCatchUp({}, std::move(answer));
}

}  // namespace rdmad::catalog
