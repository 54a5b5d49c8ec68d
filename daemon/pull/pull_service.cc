#include "daemon/pull/pull_service.h"

#include <utility>

#include "daemon/base/limits.h"
#include "daemon/catalog/lives.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/piece_list.h"
#include "daemon/plan/planner.h"
#include "daemon/pull/describe_job.h"
#include "daemon/pull/verify_job.h"

namespace rdmad::pull {
namespace {

// A client that makes its own tensors calls Describe for the newest version, and then pulls it by
// number. A pull within this time is treated as a pull of what was the newest.
constexpr absl::Duration kDescribeToPull = absl::Seconds(10);

}  // namespace

PullService::PullService(const Dependencies& deps)
    : Actor(deps.pull_service),
      deps_(deps),
      receiver_{engine::Throttle(mailbox(), deps.rate_limit),
                DeltaPolicy(deps.delta, deps.rate_limit)},
      cache_(Callback<ModelKey>(
          [this](const ModelKey& model) { advertiser_.OnCopiesChanged(model); })),
      advertiser_(deps_, cache_) {}

void PullService::OnLeft(SessionId session) {
  if (const auto owner = sessions_.find(session); owner != sessions_.end())
    owner->second.pins.clear();
}

void PullService::OnSessionClosed(SessionId session) {
  sessions_.erase(session);
  advertiser_.OnSessionClosed(session);
  receiver_.gpu_readers.OnSessionClosed(session);
}

void PullService::BeginStage(SessionId session, VersionQuery query, const plan::ContentId& layout,
                             const std::string& gpu, Reply<v1::StageResponse> reply) {
  query.was_newest = just_described_.contains(query.model);
  auto on_parsed = [this, session, gpu, query = std::move(query),
                    reply = std::move(reply)](absl::StatusOr<plan::LayoutRef> wants) mutable {
    if (!wants.ok()) return reply(WithContext(wants.status(), "cannot pull " + query.Describe()));
    const absl::StatusOr<Session*> owner = Admit(session);
    if (!owner.ok()) return reply(owner.status());
    if (reply.abandoned()) return;  // Nobody would ever release it.
    v1::StageResponse response;
    // The client may not call again for a long time, so give any warning now, from the cached view.
    if (const auto known = views_.find(query.model); known != views_.end()) {
      response.set_warning(ChooseVersion(known->second, query).value_or(VersionChoice()).warning);
    }
    const PullRequest::Reader reader = {session, (*owner)->client, *wants, gpu};
    auto [id, stage] = StartStage(reader, query);
    if (!query.observer) advertiser_.OnOpened(id, query.model, reader);
    (*owner)->stages[id] = std::move(stage);
    response.set_stage(id);
    reply(std::move(response));
  };
  deps_.planner.Send(&plan::Planner::GetLayout, layout,
                     Then<plan::LayoutRef>(std::move(on_parsed)));
}

void PullService::Wait(SessionId session, uint64_t stage, absl::Duration wait, bool on_host,
                       Reply<v1::WaitStagedResponse> reply) {
  const auto owner = sessions_.find(session);
  if (owner == sessions_.end()) return reply(NoSuchSession());
  auto& [client, stages, subscriptions, pins] = owner->second;
  for (const auto& [id, subscription] : subscriptions) {
    if (std::unique_ptr<PullRequest> offered = subscription.subscriber->Claim(stage))
      stages[stage] = std::move(offered);
  }
  const auto found = stages.find(stage);
  if (found == stages.end()) {
    return reply(FailedPrecondition("this client has no such stage, or has released it"));
  }
  if (on_host) found->second->MoveToHost();
  found->second->Wait(wait, std::move(reply));
}

void PullService::Release(SessionId session, uint64_t stage,
                          std::optional<PullRequest::Install> install, bool keep,
                          Reply<v1::ReleaseResponse> reply) {
  const auto owner = sessions_.find(session);
  if (owner == sessions_.end()) return reply(v1::ReleaseResponse());
  auto& [client, stages, subscriptions, pins] = owner->second;
  if (const auto staged = stages.find(stage); staged != stages.end() && install) {
    staged->second->OnInstalled(*install);
    advertiser_.OnInstalled(*staged->second);
  }
  advertiser_.OnEnded(session, stage);
  if (!keep) {
    stages.erase(stage);
    pins.erase(stage);
    subscriptions.erase(stage);
  }
  reply(v1::ReleaseResponse());
}

void PullService::Subscribe(SessionId session, SubscriptionSpec spec, const plan::ContentId& layout,
                            Reply<v1::SubscribeResponse> reply) {
  auto on_parsed = [this, session, spec = std::move(spec),
                    reply = std::move(reply)](absl::StatusOr<plan::LayoutRef> wants) mutable {
    const std::string context = "cannot subscribe to " + spec.Describe();
    if (!wants.ok()) return reply(WithContext(wants.status(), context));
    const absl::StatusOr<Session*> owner = Admit(session);
    if (!owner.ok()) return reply(owner.status());
    const uint64_t id = ++requests_started_;
    auto on_joined = [this, session, id, context,
                      reply = std::move(reply)](const absl::Status& joined) mutable {
      if (!joined.ok() || reply.abandoned() || !sessions_.contains(session)) {
        Release(session, id, /*install=*/std::nullopt, /*keep=*/false, {});
        return reply(joined.ok() ? NoSuchSession() : WithContext(joined, context));
      }
      v1::SubscribeResponse response;
      response.set_subscription(id);
      const auto& subscriptions = sessions_.at(session).subscriptions;
      if (const auto open = subscriptions.find(id); open != subscriptions.end()) {
        advertiser_.OnOpened(id, open->second.model, open->second.reader);
        response.set_warning(open->second.subscriber->Warning());
      }
      reply(std::move(response));
    };
    Subscription& subscription = (*owner)->subscriptions[id];
    subscription.model = spec.newest.model;
    subscription.reader = {session,        (*owner)->client, *wants,   spec.gpu,
                           spec.key.group, spec.rank,        spec.size};
    subscription.subscriber = std::make_unique<Subscriber>(
        deps_, live_subscriptions_, std::move(spec),
        std::bind_front(&PullService::StartStage, this, subscription.reader),
        Then<void>(std::move(on_joined)));
  };
  deps_.planner.Send(&plan::Planner::GetLayout, layout,
                     Then<plan::LayoutRef>(std::move(on_parsed)));
}

void PullService::NextUpdate(SessionId session, uint64_t subscription, absl::Duration wait,
                             Reply<v1::NextUpdateResponse> reply) {
  const auto owner = sessions_.find(session);
  if (owner == sessions_.end()) return reply(NoSuchSession());
  const auto found = owner->second.subscriptions.find(subscription);
  if (found == owner->second.subscriptions.end()) {
    return reply(FailedPrecondition("this client has no such subscription, or has released it"));
  }
  // An update counts as a stage once it is taken.
  if (owner->second.stages.size() >= kMaxOpenRequests) return reply(Admit(session).status());
  found->second.subscriber->Next(wait, std::move(reply));
}

template <typename Job, typename Response, typename... Args>
void PullService::StartInquiry(Reply<Response> reply, const Args&... args) {
  if (inquiries_.empty()) SweepInquiriesLater();
  const uint64_t id = ++requests_started_;
  const auto asker = std::make_shared<Reply<Response>>(std::move(reply));
  auto on_done = Then<Response>([this, id, asker](absl::StatusOr<Response> result) {
    inquiries_.erase(id);
    (*asker)(std::move(result));
  });
  inquiries_[id] = {[asker] { return asker->abandoned(); },
                    std::make_unique<Job>(deps_, args..., std::move(on_done))};
}

// Drops abandoned inquiries. A caller that has hung up gets its Admission places back only then
// (BOUNDED).
void PullService::SweepInquiriesLater() {
  inquiry_sweep_ = After(absl::Milliseconds(100), [this] {
    std::erase_if(inquiries_, [](const auto& entry) { return entry.second.abandoned(); });
    if (!inquiries_.empty()) SweepInquiriesLater();
  });
}

void PullService::Describe(const VersionQuery& query, Reply<v1::DescribeResponse> reply) {
  if (query.wants_newest()) {
    reply = std::move(reply).From<v1::DescribeResponse>([this, model = query.model](auto response) {
      just_described_[model] =
          After(kDescribeToPull, [this, model] { just_described_.erase(model); });
      return response;
    });
  }
  StartInquiry<DescribeJob>(std::move(reply), query);
}

void PullService::Digest(const VersionQuery& query, const plan::ContentId& layout,
                         Reply<v1::DigestResponse> reply) {
  StartInquiry<VerifyJob>(std::move(reply), query, layout);
}

void PullService::BeginPin(SessionId session, const VersionQuery& query,
                           Reply<v1::PinResponse> reply) {
  const absl::StatusOr<Session*> owner = Admit(session);
  if (!owner.ok()) return reply(owner.status());
  const uint64_t id = ++requests_started_;
  auto on_done = [this, session, id,
                  reply = std::move(reply)](absl::StatusOr<v1::PinResponse> pinned) mutable {
    if (pinned.ok() && pinned->warning().empty() && !reply.abandoned()) {
      pinned->set_pin(id);
    } else {
      Release(session, id, /*install=*/std::nullopt, /*keep=*/false, {});
    }
    reply(std::move(pinned));
  };
  (*owner)->pins[id] = std::make_unique<Pinning>(deps_, live_pins_, session, query,
                                                 Then<v1::PinResponse>(std::move(on_done)));
}

void PullService::WaitInstalled(const InstallQuery& query, Reply<v1::WaitInstalledResponse> reply) {
  StartInquiry<InstallWatch>(std::move(reply), query);
}

void PullService::FindCopies(catalog::VersionId version,
                             Reply<std::vector<engine::PieceTableRef>> reply) {
  std::vector<engine::PieceTableRef> tables;
  for (const VersionCopyRef& copy : cache_.Find(version)) tables.push_back(copy->table());
  reply(std::move(tables));
}

void PullService::ListPieces(const wire::Process& /*from*/, const wire::ListPieces& request,
                             Reply<wire::Response> reply) {
  const std::vector<VersionCopyRef> copies = cache_.Find(catalog::VersionId{request.version_id()});
  std::vector<Reply<plan::DocumentRef>> lists =
      Gather(copies.size(),
             std::move(reply).From<std::vector<plan::DocumentRef>>([](const auto& documents) {
               wire::Response response;
               for (const plan::DocumentRef& list : documents)
                 response.mutable_piece_lists()->add_documents(list->id);
               return response;
             }));
  for (size_t i = 0; const VersionCopyRef& copy : copies) {
    auto share = [this,
                  listed = std::move(lists[i++])](absl::StatusOr<plan::DocumentRef> list) mutable {
      if (!list.ok()) return listed(list.status());
      deps_.documents.Send(&plan::Documents::Add, *std::move(list), std::move(listed));
    };
    Offload(
        Work::kPlanning,
        [plan = copy->plan(), pieces = copy->ListRelayable()] {
          return plan::WritePieceList(pieces);
        },
        Then<plan::DocumentRef>(std::move(share)));
  }
}

void PullService::OnModelChanged(const catalog::ModelView& view) {
  if (view.record->versions().empty()) {
    views_.erase(view.key);
  } else {
    views_[view.key] = view;
  }
  SweepPins(deps_, live_pins_, view);
  advertiser_.OnModelChanged(view);
  if (view.record->versions().empty()) receiver_.gpu_readers.Forget(view.key);
  // The model has been removed, so it will not reuse its spare segments.
  if (cache_.OnModelChanged(view) && view.record->versions().empty())
    deps_.memory.Send(&memory::Memory::Trim, Reply<v1::TrimResponse>());
}

void PullService::OnMembersChanged(const catalog::MembersRef& members) {
  for (auto& [key, view] : views_) {
    view.members = members;
    SweepPins(deps_, live_pins_, view);
  }
}

void PullService::DropIdleCopies(Reply<void> reply) {
  for (const auto& [model, version, segment, size_bytes] : cache_.ListIdle())
    cache_.EvictIfIdle(segment);
  reply(absl::OkStatus());
}

void PullService::ListEvictable(Reply<memory::EvictionCandidates> reply) {
  const auto evict = Callback<uint64_t>([this](uint64_t segment) { cache_.EvictIfIdle(segment); });
  memory::EvictionCandidates candidates;
  for (const auto& [model, version, segment, size_bytes] : cache_.ListIdle()) {
    const auto view = views_.find(model);
    const wire::Version* kept =
        view == views_.end() ? nullptr : catalog::FindVersion(*view->second.record, version);
    candidates.evictable.push_back({model,
                                    size_bytes,
                                    std::bind_front(evict, segment),
                                    kept != nullptr && catalog::Lives(view->second).IsOver(*kept),
                                    {segment}});
  }
  reply(std::move(candidates));
}

void PullService::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_bytes_received(*receiver_.bytes);
  report.mutable_memory()->set_pool_bytes(receiver_.slots->size_bytes());
  report.set_checksum_failures(receiver_.checksum_failures);
  for (const auto& [id, session] : sessions_) {
    for (const auto& [number, stage] : session.stages) stage->Report(report);
    for (const auto& [number, subscription] : session.subscriptions)
      subscription.subscriber->Report(report);
  }
  advertiser_.Report(report);
  reply(std::move(report));
}

absl::StatusOr<PullService::Session*> PullService::Admit(SessionId session) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return NoSuchSession();
  const auto& [client, stages, subscriptions, pins] = found->second;
  if (stages.size() + subscriptions.size() + pins.size() >= kMaxOpenRequests) {
    return ResourceExhausted(
        "this client has %d stages and subscriptions open, with its pins; release some",
        kMaxOpenRequests);
  }
  return &found->second;
}

Subscriber::NumberedStage PullService::StartStage(const PullRequest::Reader& reader,
                                                  VersionQuery query) {
  return {++requests_started_,
          std::make_unique<PullRequest>(deps_, cache_, receiver_, reader, std::move(query))};
}

}  // namespace rdmad::pull
