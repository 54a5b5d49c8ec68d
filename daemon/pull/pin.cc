#include "daemon/pull/pin.h"

#include <utility>

#include "daemon/base/limits.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/roster.h"

namespace rdmad::pull {
namespace {

// The version stays pinned until this update succeeds, so its deadline outlasts any outage.
void Unpin(const Dependencies& deps, const ModelKey& model, uint64_t id) {
  const catalog::Catalog::Change unpin = [id](wire::Model& record) {
    catalog::RemovePin(record, id);
    return absl::OkStatus();
  };
  deps.catalog.Send(&catalog::Catalog::Update, model, unpin, deps.runtime.Now() + kMaxTimeout,
                    Reply<catalog::ModelRecord>());
}

}  // namespace

Pinning::Pinning(const Dependencies& deps, std::set<uint64_t>& live, SessionId session,
                 const VersionQuery& query, Reply<v1::PinResponse> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      live_(live),
      session_(session),
      query_(query),
      id_(runtime().Random()),
      deadline_(Now() + query.timeout),
      done_(std::move(done)),
      search_(deps, query, IfOk<FoundVersion>(std::bind_front(&Pinning::Add, this)),
              [this] {
                v1::PinResponse response;
                response.set_warning(search_.warning());
                if (query_.stop_at_warning) done_(response);
              }),
      deadline_timer_(At(deadline_, [this] { OnError(search_.TimedOut()); })) {
  live_.insert(id_);
}

Pinning::~Pinning() {
  live_.erase(id_);
  if (added_) Unpin(deps_, query_.model, id_);
}

void Pinning::Add(const FoundVersion& found) {
  deadline_timer_.Cancel();
  added_ = true;
  wire::Model::Pin pin;
  pin.set_id(id_);
  pin.set_version_id(static_cast<uint64_t>(catalog::IdOf(found.version)));
  *pin.mutable_node() = deps_.self;
  v1::PinResponse response;
  response.set_run(found.version.run());
  response.set_version(found.version.number());
  if (found.takes_part) {
    response.set_life(found.version.life());
    deps_.roster.Send(&catalog::Roster::AddReader, session_, query_.model, found.version.life(),
                      found.version.sequence());
  }
  deps_.catalog.Send(
      &catalog::Catalog::Update, query_.model,
      catalog::Catalog::Change([pin](wire::Model& record) { return catalog::AddPin(record, pin); }),
      deadline_, IfOk<catalog::ModelRecord>([this, response](const catalog::ModelRecord&) {
        done_(response);
      }));
}

void Pinning::OnError(const absl::Status& error) {
  done_(WithContext(error, "cannot pin " + query_.Describe()));
}

void SweepPins(const Dependencies& deps, const std::set<uint64_t>& live,
               const catalog::ModelView& view) {
  const auto& members = view.members->by_name;
  const bool sweeps_for_all = !members.empty() && members.begin()->first == deps.self.node();
  for (const wire::Model::Pin& pin : view.record->pins()) {
    const bool is_orphan = deps.IsSelf(pin.node())
                               ? !live.contains(pin.id())
                               : sweeps_for_all && view.members->IsGone(pin.node());
    if (is_orphan) Unpin(deps, view.key, pin.id());
  }
}

}  // namespace rdmad::pull
