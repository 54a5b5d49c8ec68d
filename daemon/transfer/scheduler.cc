#include "daemon/transfer/scheduler.h"

#include <utility>

#include "daemon/catalog/lives.h"
#include "daemon/limits.h"
#include "daemon/planner/piece_list.h"
#include "daemon/planner/planner.h"
#include "daemon/store/documents.h"
#include "daemon/transfer/description.h"
#include "daemon/verify/digestion.h"

namespace rdmad {

Scheduler::Scheduler(const NodeContext& context)
    : Actor(context.scheduler),
      context_(context),
      receiver_{LandingPool(mailbox()), Throttle(mailbox(), context.config.rate_limit),
                ReadWindow(mailbox()), DeltaPolicy(context.config)},
      cache_(Callback<ModelKey>([this](const ModelKey& model) { board_.OnCopiesChanged(model); })),
      desk_(mailbox(), cache_),
      board_(context, cache_) {}

void Scheduler::OnLeft(SessionId session) {
  if (const auto owner = sessions_.find(session); owner != sessions_.end())
    owner->second.pins.clear();
}

void Scheduler::OnSessionClosed(SessionId session) {
  sessions_.erase(session);
  board_.OnSessionClosed(session);
}

void Scheduler::BeginStage(SessionId session, VersionQuery query, const ContentId& layout,
                           const std::string& gpu, Reply<v1::StageResponse> reply) {
  auto on_parsed = [this, session, gpu, query = std::move(query),
                    reply = std::move(reply)](absl::StatusOr<LayoutRef> wants) mutable {
    if (!wants.ok()) return reply(WithContext(wants.status(), "cannot pull " + query.Describe()));
    const absl::StatusOr<Session*> owner = Admit(session);
    if (!owner.ok()) return reply(owner.status());
    if (reply.abandoned()) return;  // Nobody would ever release it.
    v1::StageResponse response;
    // The client may not ask again for a long while, so it is warned from what is known already.
    if (const auto known = views_.find(query.model); known != views_.end()) {
      response.set_warning(ChooseVersion(known->second, query).value_or(VersionChoice()).warning);
    }
    const Stage::Reader reader = {session, (*owner)->client, *wants, gpu};
    auto [id, stage] = StartStage(reader, query);
    if (!query.observer) board_.OnOpened(id, query.model, reader);
    (*owner)->stages[id] = std::move(stage);
    response.set_stage(id);
    reply(std::move(response));
  };
  context_.planner.Send(&Planner::GetLayout, layout, Then<LayoutRef>(std::move(on_parsed)));
}

void Scheduler::Wait(SessionId session, uint64_t stage, absl::Duration wait,
                     Reply<v1::WaitStagedResponse> reply) {
  const auto owner = sessions_.find(session);
  if (owner == sessions_.end()) return reply(NoSuchSession());
  auto& [client, stages, subscriptions, pins] = owner->second;
  for (const auto& [id, subscription] : subscriptions) {
    if (std::unique_ptr<Stage> offered = subscription.subscriber->Claim(stage))
      stages[stage] = std::move(offered);
  }
  const auto found = stages.find(stage);
  if (found == stages.end()) {
    return reply(FailedPrecondition("this client has no such stage, or has released it"));
  }
  found->second->Wait(wait, std::move(reply));
}

void Scheduler::Release(SessionId session, uint64_t stage, std::optional<Stage::Install> install,
                        bool keep, Reply<v1::ReleaseResponse> reply) {
  const auto owner = sessions_.find(session);
  if (owner == sessions_.end()) return reply(v1::ReleaseResponse());
  auto& [client, stages, subscriptions, pins] = owner->second;
  if (const auto staged = stages.find(stage); staged != stages.end() && install) {
    staged->second->OnInstalled(*install);
    board_.OnInstalled(*staged->second);
  }
  board_.OnEnded(session, stage);
  if (!keep) {
    stages.erase(stage);
    pins.erase(stage);
    subscriptions.erase(stage);
  }
  reply(v1::ReleaseResponse());
}

void Scheduler::Subscribe(SessionId session, SubscriptionSpec spec, const ContentId& layout,
                          Reply<v1::SubscribeResponse> reply) {
  auto on_parsed = [this, session, spec = std::move(spec),
                    reply = std::move(reply)](absl::StatusOr<LayoutRef> wants) mutable {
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
        board_.OnOpened(id, open->second.model, open->second.reader);
        response.set_warning(open->second.subscriber->Warning());
      }
      reply(std::move(response));
    };
    Subscription& subscription = (*owner)->subscriptions[id];
    subscription.model = spec.newest.model;
    subscription.reader = {session,        (*owner)->client, *wants,   spec.gpu,
                           spec.key.group, spec.rank,        spec.size};
    subscription.subscriber = std::make_unique<Subscriber>(
        context_, live_subscriptions_, std::move(spec),
        std::bind_front(&Scheduler::StartStage, this, subscription.reader),
        Then<void>(std::move(on_joined)));
  };
  context_.planner.Send(&Planner::GetLayout, layout, Then<LayoutRef>(std::move(on_parsed)));
}

void Scheduler::NextUpdate(SessionId session, uint64_t subscription, absl::Duration wait,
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
void Scheduler::StartInquiry(Reply<Response> reply, const Args&... args) {
  if (inquiries_.empty()) SweepInquiriesLater();
  const uint64_t id = ++requests_started_;
  const auto asker = std::make_shared<Reply<Response>>(std::move(reply));
  auto on_done = Then<Response>([this, id, asker](absl::StatusOr<Response> result) {
    inquiries_.erase(id);
    (*asker)(std::move(result));
  });
  inquiries_[id] = {[asker] { return asker->abandoned(); },
                    std::make_unique<Job>(context_, args..., std::move(on_done))};
}

// A caller that has hung up gets its places back only when its inquiries are gone (BOUNDED).
void Scheduler::SweepInquiriesLater() {
  inquiry_sweep_ = After(absl::Milliseconds(100), [this] {
    std::erase_if(inquiries_, [](const auto& entry) { return entry.second.abandoned(); });
    if (!inquiries_.empty()) SweepInquiriesLater();
  });
}

void Scheduler::Describe(const VersionQuery& query, Reply<v1::DescribeResponse> reply) {
  StartInquiry<Description>(std::move(reply), query);
}

void Scheduler::Digest(const VersionQuery& query, const ContentId& layout,
                       Reply<v1::DigestResponse> reply) {
  StartInquiry<Digestion>(std::move(reply), query, layout);
}

void Scheduler::BeginPin(SessionId session, const VersionQuery& query,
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
  (*owner)->pins[id] = std::make_unique<Pinning>(context_, live_pins_, session, query,
                                                 Then<v1::PinResponse>(std::move(on_done)));
}

void Scheduler::WaitInstalled(const InstallQuery& query, Reply<v1::WaitInstalledResponse> reply) {
  StartInquiry<InstallWatch>(std::move(reply), query);
}

void Scheduler::ListPieces(const wire::Process& /*from*/, const wire::ListPieces& request,
                           Reply<wire::Response> reply) {
  const std::vector<StagingRef> stagings = cache_.Find(VersionId{request.version_id()});
  std::vector<Reply<DocumentRef>> lists = Gather(
      stagings.size(), std::move(reply).From<std::vector<DocumentRef>>([](const auto& documents) {
        wire::Response response;
        for (const DocumentRef& list : documents)
          response.mutable_piece_lists()->add_documents(list->id);
        return response;
      }));
  for (size_t i = 0; const StagingRef& staging : stagings) {
    auto share = [this, listed = std::move(lists[i++])](absl::StatusOr<DocumentRef> list) mutable {
      if (!list.ok()) return listed(list.status());
      context_.documents.Send(&Documents::Add, *std::move(list), std::move(listed));
    };
    Offload(
        Work::kPlanning,
        [plan = staging->plan(), pieces = staging->ListRelayable()] {
          return WritePieceList(pieces);
        },
        Then<DocumentRef>(std::move(share)));
  }
}

void Scheduler::OnModelChanged(const ModelView& view) {
  if (view.record->versions().empty()) {
    views_.erase(view.key);
  } else {
    views_[view.key] = view;
  }
  SweepPins(context_, live_pins_, view);
  board_.OnModelChanged(view);
  // A model that has been removed will not be back for its segments.
  if (cache_.OnModelChanged(view) && view.record->versions().empty())
    context_.memory.Send(&Memory::Trim, Reply<v1::TrimResponse>());
}

void Scheduler::OnMembersChanged(const MembersRef& members) {
  for (auto& [key, view] : views_) {
    view.members = members;
    SweepPins(context_, live_pins_, view);
  }
}

void Scheduler::DropIdleCopies(Reply<void> reply) {
  for (const auto& [model, version, segment, size_bytes] : cache_.ListIdle(std::nullopt))
    cache_.EvictIfIdle(segment);
  reply(absl::OkStatus());
}

void Scheduler::MakeRoomOnGpu(const std::string& gpu, uint64_t size_bytes, Reply<void> reply) {
  std::vector<uint64_t> chosen;
  uint64_t chosen_bytes = 0;
  for (const auto& [model, version, segment, segment_bytes] : cache_.ListIdle(gpu)) {
    if (chosen_bytes >= size_bytes) break;
    chosen.push_back(segment);
    chosen_bytes += segment_bytes;
  }
  if (chosen_bytes < size_bytes) chosen.clear();
  for (const uint64_t segment : chosen) cache_.EvictIfIdle(segment);
  reply(absl::OkStatus());
}

void Scheduler::Survey(Reply<Holdings> reply) {
  const auto evict = Callback<uint64_t>([this](uint64_t segment) { cache_.EvictIfIdle(segment); });
  Holdings holdings;
  for (const auto& [model, version, segment, size_bytes] : cache_.ListIdle(/*gpu=*/"")) {
    const auto view = views_.find(model);
    const wire::Version* kept =
        view == views_.end() ? nullptr : FindVersion(*view->second.record, version);
    holdings.evictable.push_back({model, size_bytes, std::bind_front(evict, segment),
                                  kept != nullptr && Lives(view->second).IsOver(*kept)});
  }
  reply(std::move(holdings));
}

void Scheduler::Report(Reply<StatusReport> reply) {
  StatusReport report;
  report.mutable_memory()->set_pool_bytes(receiver_.landing.size_bytes());
  report.set_bytes_received(receiver_.bytes);
  report.set_checksum_failures(receiver_.checksum_failures);
  for (const auto& [id, session] : sessions_) {
    for (const auto& [number, stage] : session.stages) stage->Report(report);
    for (const auto& [number, subscription] : session.subscriptions)
      subscription.subscriber->Report(report);
  }
  board_.Report(report);
  reply(std::move(report));
}

absl::StatusOr<Scheduler::Session*> Scheduler::Admit(SessionId session) {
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

Subscriber::NumberedStage Scheduler::StartStage(const Stage::Reader& reader, VersionQuery query) {
  return {++requests_started_,
          std::make_unique<Stage>(context_, cache_, receiver_, reader, std::move(query))};
}

}  // namespace rdmad
