#include "daemon/push/pushes.h"

#include <algorithm>
#include <utility>

#include "daemon/base/limits.h"
#include "daemon/catalog/keys.h"

namespace rdmad::push {

Pushes::Pushes(const Dependencies& deps) : Actor(deps.pushes), deps_(deps) {}

Pushes::Model::Model(Pushes& owner, const ModelKey& key)
    : parts(owner.members_, [&owner, key] {
        return std::make_shared<catalog::Follower>(owner.mailbox(), owner.deps_.catalog,
                                                   catalog::PartTopic(key), /*afresh=*/false,
                                                   std::bind_front(&Pushes::OnParts, &owner, key));
      }) {}

void Pushes::OnSessionOpened(const SessionInfo& session) {
  sessions_[session.id] = {session.client, session.uid, Now()};
}

void Pushes::OnSessionClosed(SessionId session) {
  const auto closed = sessions_.extract(session);
  if (!closed) return;
  for (const uint64_t id : closed.mapped().pushes) pushes_.at(id)->OnClientGone();
}

void Pushes::Begin(PushSpec spec, Reply<v1::BeginPushResponse> reply) {
  const auto session = sessions_.find(spec.session);
  if (session == sessions_.end()) return reply(NoSuchSession());
  if (session->second.pushes.size() >= kMaxOpenRequests) {
    return reply(
        ResourceExhausted("this client has %d pushes whose outcome it has not collected; "
                          "wait for their commits",
                          kMaxOpenRequests));
  }
  // This may be a second try by a client that was interrupted while it waited for memory.
  for (const uint64_t id : preparing_) pushes_.at(id)->WithdrawIfAbandoned();
  std::erase_if(preparing_, [this](uint64_t id) { return !pushes_.at(id)->preparing(); });

  spec.claim.uid = session->second.uid;
  const uint64_t id = runtime().Random();
  const auto on_decided = [this, id, owner = spec.session](const absl::Status&) {
    const auto open = sessions_.find(owner);
    if (open != sessions_.end() && pushes_.contains(id)) open->second.decided.insert(id);
  };
  Push::Replies replies = {
      .begun = std::move(reply),
      .decided = Then<void>(on_decided),
      .finished = Then<void>([this, id](const absl::Status&) { OnFinished(id); })};
  Model& model = models_.try_emplace(spec.model, *this, spec.model).first->second;
  pushes_[id] =
      std::make_unique<Push>(deps_, id, std::move(spec), session->second.client, model.parts,
                             demands_, std::bind_front(&Pushes::Admit, this), std::move(replies));
  model.pushes[id] = pushes_[id].get();
  session->second.pushes.insert(id);
  preparing_.insert(id);
}

void Pushes::OnFinished(uint64_t id) {
  const PushSpec& spec = pushes_.at(id)->spec();
  if (const auto open = sessions_.find(spec.session); open != sessions_.end()) {
    open->second.pushes.erase(id);
    open->second.decided.erase(id);
  }
  const auto model = models_.find(spec.model);
  model->second.pushes.erase(id);
  preparing_.erase(id);
  pushes_.erase(id);
  if (model->second.pushes.empty()) models_.erase(model);
}

void Pushes::ShareMaxima(const v1::ShareMaximaRequest& request,
                         Reply<v1::ShareMaximaResponse> reply) {
  const absl::StatusOr<Push*> push = Find(SessionId{request.session()}, request.push());
  const absl::Status shared = push.ok() ? (*push)->ShareMaxima(request.batch()) : push.status();
  shared.ok() ? reply(v1::ShareMaximaResponse()) : reply(shared);
}

void Pushes::WaitMaxima(SessionId session, uint64_t push, uint32_t batch, absl::Duration wait,
                        Reply<v1::WaitMaximaResponse> reply) {
  const absl::StatusOr<Push*> found = Find(session, push);
  if (!found.ok()) return reply(found.status());
  (*found)->WaitMaxima(batch, wait, std::move(reply));
}

void Pushes::End(const v1::EndPushRequest& request, Reply<v1::EndPushResponse> reply) {
  const absl::StatusOr<Push*> push = Find(SessionId{request.session()}, request.push());
  const absl::Status ended = push.ok() ? (*push)->End(request) : push.status();
  if (!ended.ok()) return reply(ended);
  v1::EndPushResponse response;
  const std::set<uint64_t>& decided = sessions_.at(SessionId{request.session()}).decided;
  response.mutable_decided()->Add(decided.begin(), decided.end());
  reply(std::move(response));
}

void Pushes::Wait(SessionId session, uint64_t push, absl::Duration wait,
                  Reply<v1::WaitCommitResponse> reply) {
  const absl::StatusOr<Push*> found = Find(session, push);
  if (!found.ok()) return reply(found.status());
  (*found)->Wait(wait, std::move(reply));
}

void Pushes::PoolMaxima(const wire::Process& /*from*/, wire::PoolMaxima request,
                        Reply<wire::Response> reply) {
  hub_.Pool(std::move(request), std::move(reply));
}

void Pushes::OnModelChanged(const catalog::ModelView& view) {
  hub_.OnModelChanged(view);
  const std::vector<Push*> undecided = Undecided(view.key);
  NoteAbort(view, undecided);
  for (Push* push : undecided) push->OnModelChanged(view);
}

void Pushes::OnMembersChanged(const catalog::MembersRef& members) {
  members_ = members;
  for (auto& [key, model] : models_) {
    model.parts.SetMembers(members);
    for (Push* push : Undecided(key)) push->OnMembersChanged(members);
  }
}

void Pushes::OnParts(const ModelKey& model, const catalog::TopicNews& news) {
  if (!models_.at(model).parts.Apply(news)) return;
  for (Push* push : Undecided(model)) push->Review();
}

void Pushes::AnnounceAgain() {
  for (const auto& [id, push] : pushes_) push->Announce();
}

void Pushes::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  for (const auto& [id, push] : pushes_) push->Report(report);
  reply(std::move(report));
}

absl::StatusOr<wire::Attempt> Pushes::Admit(const PushSpec& spec, const wire::Life& life,
                                            const catalog::ModelView& view,
                                            const std::vector<wire::Attempt>& sealed) {
  const Claim& claim = spec.claim;
  wire::Attempt attempt = catalog::NextAttempt(*view.record, life, claim.version);
  std::set<uint64_t> pending;
  for (const Push* other : Undecided(spec.model)) {
    const wire::Attempt& theirs = *other->attempt();
    if (theirs.run() != life.run()) continue;
    pending.insert(theirs.version());
    // Leftover ranks of another life are not in the way, since no version mixes two lives.
    const bool is_twin = catalog::SameAttempt(theirs, attempt) ||
                         (claim.world_size == 1 && theirs.version() == attempt.version());
    if (other->spec().claim.rank != claim.rank || !is_twin) continue;
    // Only a single rank may take the next free number. Several ranks could each guess differently,
    // and so mix two steps.
    if (claim.version || claim.world_size > 1) {
      return AlreadyExists(
          "rank %d is already pushing version %d; give each process its own rank, and each step "
          "its own version",
          claim.rank, attempt.version());
    }
    attempt = catalog::NextAttempt(*view.record, life, attempt.version() + 1);
  }
  // A draining daemon still admits the other ranks of a version that has begun here.
  if (draining_ && !pending.contains(attempt.version())) return Draining(deps_.self.node());
  RDMAD_RETURN_IF_ERROR(catalog::CheckMayPush(*view.record, life.run(), attempt.version()));
  if (pending.size() >= kMaxPendingVersions && !pending.contains(attempt.version())) {
    return ResourceExhausted(
        "%d versions are waiting to commit, from version %d on; check that every rank pushes",
        pending.size(), *pending.begin());
  }
  RDMAD_RETURN_IF_ERROR(TellOfRecentAbort(spec, attempt, view, sealed));
  return attempt;
}

absl::Status Pushes::TellOfRecentAbort(const PushSpec& spec, const wire::Attempt& attempt,
                                       const catalog::ModelView& view,
                                       const std::vector<wire::Attempt>& sealed) {
  const auto found = recent_aborts_.find(spec.model);
  if (found == recent_aborts_.end()) return absl::OkStatus();
  auto& [outcome, seen, told_ranks] = found->second;
  const bool was_expected = outcome.attempt().run() == attempt.run() &&
                            outcome.attempt().version() == attempt.version() &&
                            outcome.world_size() == spec.claim.world_size &&
                            spec.claim.world_size > 1 && sessions_.at(spec.session).opened < seen;
  const bool retry_under_way = std::ranges::any_of(
      sealed, [&](const wire::Attempt& other) { return catalog::SameAttempt(other, attempt); });
  // The abort of a life that has committed does not concern a process of another life.
  const wire::Life* failed = catalog::FindLife(*view.record, outcome.attempt().life());
  const bool is_stranger =
      failed != nullptr && failed->commits() > 0 && failed->id() != attempt.life();
  if (!was_expected || is_stranger || retry_under_way ||
      !told_ranks.insert(spec.claim.rank).second) {
    return absl::OkStatus();
  }
  return Aborted("it has already failed: %s", outcome.error());
}

void Pushes::NoteAbort(const catalog::ModelView& view, const std::vector<Push*>& undecided) {
  const auto& outcomes = view.record->outcomes();  // Empty once a removed model is forgotten.
  if (outcomes.empty() || outcomes.rbegin()->code() == 0) {
    recent_aborts_.erase(view.key);
    return;
  }
  const wire::Outcome& latest = *outcomes.rbegin();
  const auto known = recent_aborts_.find(view.key);
  if (known != recent_aborts_.end() &&
      catalog::SameAttempt(known->second.outcome.attempt(), latest.attempt())) {
    return;
  }
  RecentAbort& abort = recent_aborts_[view.key] = {latest, Now()};
  for (const Push* push : undecided) {
    if (catalog::SameAttempt(*push->attempt(), latest.attempt()))
      abort.told_ranks.insert(push->spec().claim.rank);
  }
}

absl::StatusOr<Push*> Pushes::Find(SessionId session, uint64_t push) {
  if (!sessions_.contains(session)) return NoSuchSession();
  const auto found = pushes_.find(push);
  if (found == pushes_.end() || found->second->spec().session != session) {
    return FailedPrecondition("this client has no such push, or has been told its outcome already");
  }
  return found->second.get();
}

std::vector<Push*> Pushes::Undecided(const ModelKey& model) const {
  std::vector<Push*> found;
  const auto known = models_.find(model);
  if (known == models_.end()) return found;
  for (const auto& [id, push] : known->second.pushes) {
    if (push->undecided()) found.push_back(push);
  }
  std::ranges::stable_sort(found, {}, [](const Push* push) { return push->attempt()->version(); });
  return found;
}

}  // namespace rdmad::push
