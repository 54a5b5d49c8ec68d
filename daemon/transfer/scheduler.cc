#include "daemon/transfer/scheduler.h"

#include <utility>

#include "daemon/limits.h"
#include "daemon/planner/planner.h"

namespace rdmad {

Scheduler::Scheduler(const NodeContext& context) : Actor(context.scheduler), context_(context) {}

void Scheduler::BeginStage(SessionId session, VersionQuery query, const ContentId& layout,
                           Reply<v1::StageResponse> reply) {
  auto on_parsed = [this, session, query = std::move(query),
                    reply = std::move(reply)](absl::StatusOr<LayoutRef> wants) mutable {
    if (!wants.ok()) return reply(WithContext(wants.status(), "cannot pull " + query.Describe()));
    const auto found = sessions_.find(session);
    if (found == sessions_.end()) return reply(NoSuchSession());
    auto& [client, stages] = found->second;
    if (stages.size() >= kMaxOpenRequests) {
      return reply(
          ResourceExhausted("this client has %d stages open; release some", kMaxOpenRequests));
    }
    if (reply.abandoned()) return;  // Nobody would ever release it.
    v1::StageResponse response;
    response.set_stage(++requests_started_);
    stages[response.stage()] = std::make_unique<Stage>(context_, cache_, counters_, client,
                                                       std::move(query), *std::move(wants));
    reply(std::move(response));
  };
  context_.planner.Send(&Planner::GetLayout, layout, Then<LayoutRef>(std::move(on_parsed)));
}

void Scheduler::Wait(SessionId session, uint64_t stage, absl::Duration wait,
                     Reply<v1::WaitStagedResponse> reply) {
  const auto owner = sessions_.find(session);
  if (owner == sessions_.end()) return reply(NoSuchSession());
  const auto found = owner->second.stages.find(stage);
  if (found == owner->second.stages.end()) {
    return reply(FailedPrecondition("this client has no such stage, or has released it"));
  }
  found->second->Wait(wait, std::move(reply));
}

void Scheduler::Release(SessionId session, uint64_t stage, Reply<v1::ReleaseResponse> reply) {
  if (const auto owner = sessions_.find(session); owner != sessions_.end()) {
    owner->second.stages.erase(stage);
  }
  reply(v1::ReleaseResponse());
}

void Scheduler::Describe(const VersionQuery& query, Reply<v1::DescribeResponse> reply) {
  std::erase_if(descriptions_, [](const auto& entry) { return entry.second.reply.abandoned(); });
  const uint64_t id = ++requests_started_;
  auto on_done =
      Then<v1::DescribeResponse>([this, id](absl::StatusOr<v1::DescribeResponse> result) {
        if (auto open = descriptions_.extract(id)) open.mapped().reply(std::move(result));
      });
  descriptions_[id] = {std::move(reply),
                       std::make_unique<Description>(context_, query, std::move(on_done))};
}

void Scheduler::OnModelChanged(const ModelView& view) {
  // A model that has been removed will not be back for its segments.
  if (cache_.OnModelChanged(view) && view.record->versions().empty())
    context_.memory.Send(&Memory::Trim);
}

void Scheduler::Survey(Reply<Holdings> reply) {
  const auto evict = Callback<uint64_t>([this](uint64_t segment) { cache_.EvictIfIdle(segment); });
  Holdings holdings;
  for (const auto& [segment, size_bytes] : cache_.ListIdle()) {
    holdings.evictable.push_back({size_bytes, std::bind_front(evict, segment)});
  }
  reply(std::move(holdings));
}

void Scheduler::Report(Reply<StatusReport> reply) {
  StatusReport report;
  report.set_bytes_received(counters_.bytes);
  report.set_checksum_failures(counters_.checksum_failures);
  reply(std::move(report));
}

}  // namespace rdmad
