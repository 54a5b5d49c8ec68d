#include "daemon/transfer/pin.h"

#include <utility>

#include "daemon/catalog/catalog.h"
#include "daemon/catalog/roster.h"
#include "daemon/limits.h"

namespace rdmad {
namespace {

// The version stays until this gets through, so it outlasts any outage.
void Unpin(const NodeContext& context, const ModelKey& model, uint64_t id) {
  const Catalog::Change unpin = [id](wire::Model& record) {
    RemovePin(record, id);
    return absl::OkStatus();
  };
  context.catalog.Send(&Catalog::Update, model, unpin, context.runtime.Now() + kMaxTimeout,
                       Reply<ModelRecord>());
}

}  // namespace

Pinning::Pinning(const NodeContext& context, std::set<uint64_t>& live, SessionId session,
                 const VersionQuery& query, Reply<v1::PinResponse> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      live_(live),
      session_(session),
      query_(query),
      id_(runtime().Random()),
      deadline_(Now() + query.timeout),
      done_(std::move(done)),
      search_(context, query, IfOk<FoundVersion>(std::bind_front(&Pinning::Add, this)),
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
  if (added_) Unpin(context_, query_.model, id_);
}

void Pinning::Add(const FoundVersion& found) {
  deadline_timer_.Cancel();
  added_ = true;
  wire::Model::Pin pin;
  pin.set_id(id_);
  pin.set_version_id(static_cast<uint64_t>(IdOf(found.version)));
  *pin.mutable_node() = context_.self;
  v1::PinResponse response;
  response.set_run(found.version.run());
  response.set_version(found.version.number());
  if (found.takes_part) {
    response.set_life(found.version.life());
    context_.roster.Send(&Roster::AddReader, session_, query_.model, found.version.life(),
                         found.version.sequence());
  }
  context_.catalog.Send(
      &Catalog::Update, query_.model,
      Catalog::Change([pin](wire::Model& record) { return AddPin(record, pin); }), deadline_,
      IfOk<ModelRecord>([this, response](const ModelRecord&) { done_(response); }));
}

void Pinning::OnError(const absl::Status& error) {
  done_(WithContext(error, "cannot pin " + query_.Describe()));
}

void SweepPins(const NodeContext& context, const std::set<uint64_t>& live, const ModelView& view) {
  const auto& members = view.members->by_name;
  const bool sweeps_for_all = !members.empty() && members.begin()->first == context.config.name;
  for (const wire::Model::Pin& pin : view.record->pins()) {
    const bool is_orphan = context.IsSelf(pin.node())
                               ? !live.contains(pin.id())
                               : sweeps_for_all && view.members->IsGone(pin.node());
    if (is_orphan) Unpin(context, view.key, pin.id());
  }
}

}  // namespace rdmad
