#include "daemon/memory/memory.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/page_tables.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/base/log.h"
#include "daemon/gpu/movement.h"
#include "daemon/metrics/monitor.h"

namespace rdmad::memory {
namespace {

// How often waiting requests look again for memory to evict. Nothing announces that a lease has
// ended.
constexpr absl::Duration kSurveyInterval = absl::Milliseconds(50);

// A turn lasts twice as long as its request has waited, clamped to these bounds.
constexpr absl::Duration kShortestTurn = absl::Seconds(2);
constexpr absl::Duration kLongestTurn = absl::Seconds(60);

bool MayEvict(const Allocation& allocation, const EvictionCandidates::Evictable& item) {
  return !item.only_for_pushes || allocation.writer.has_value();
}

// Evicts the least valuable candidates that together make room under every limit. If even all of
// them would not be enough, evicts nothing and returns false.
bool MakeRoom(const Allocation& allocation, const std::vector<Quotas::Limit>& limits,
              const std::vector<EvictionCandidates::Evictable>& evictable) {
  const uint64_t size_bytes = allocation.size_bytes;
  std::set<size_t> chosen;
  for (const Quotas::Limit& limit : limits) {
    uint64_t room = limit.room_bytes;
    // Each limit's scope includes the last.
    for (const size_t i : chosen) room += evictable[i].size_bytes;
    for (size_t i = 0; i < evictable.size() && room < size_bytes; ++i) {
      if (!limit.Covers(evictable[i].model) || !MayEvict(allocation, evictable[i])) continue;
      if (chosen.insert(i).second) room += evictable[i].size_bytes;
    }
    if (room < size_bytes) return false;
  }
  for (const size_t i : chosen) evictable[i].evict();
  return true;
}

}  // namespace

Memory::Memory(const Dependencies& deps, std::vector<EvictableLister> listers)
    : Actor(deps.memory),
      deps_(deps),
      listers_(std::move(listers)),
      host_(deps.host_memory_bytes, deps.max_spare_segments),
      quotas_(deps.quotas) {}

void Memory::OnSessionClosed(SessionId session) {
  sessions_.erase(session);
  for (GpuCache& cache : std::views::values(gpus_)) cache.OnSessionClosed(session);
}

void Memory::OnGpuState(SessionId session, const v1::GpuState& state) {
  if (const auto open = sessions_.find(session); open != sessions_.end()) open->second = state;
}

void Memory::Allocate(Allocation allocation, Reply<Lent> reply) {
  allocation.size_bytes = ChooseSize(allocation);
  if (allocation.size_bytes > host_.budget_bytes()) {
    return reply(ResourceExhausted(
        "it needs %s of memory on node %s, whose whole budget is %s; raise --host-memory%s",
        FormatBytes(allocation.size_bytes), Quote(deps_.node_name),
        FormatBytes(host_.budget_bytes()),
        allocation.gpu.empty() ? "" : ", which also counts weights that are on GPUs"));
  }
  for (const Quotas::Limit& limit : quotas_.LimitsOf(allocation.model)) {
    if (allocation.size_bytes <= limit.bytes) continue;
    return reply(ResourceExhausted(
        "it needs %s of memory on node %s, more than %s; raise --memory-quota",
        FormatBytes(allocation.size_bytes), Quote(deps_.node_name), limit.Describe()));
  }
  waiters_.push_back({std::move(allocation), std::move(reply), Now(), Now()});
  Serve();
}

// Grants `better_size_bytes` only if half of every limit stays free, so that a job which was sized
// to fit its budget exactly still fits.
uint64_t Memory::ChooseSize(const Allocation& allocation) const {
  const auto leaves_half = [&](const Quotas::Limit& limit) {
    return limit.room_bytes >= allocation.better_size_bytes + (limit.bytes / 2);
  };
  const bool can_spare = allocation.better_size_bytes > allocation.size_bytes &&
                         std::ranges::all_of(LimitsOf(allocation), leaves_half);
  const uint64_t size_bytes = can_spare ? allocation.better_size_bytes : allocation.size_bytes;
  return RoundUp(std::max<uint64_t>(size_bytes, 1), kPageBytes);
}

void Memory::OnHome(Waiter& waiter, SegmentRef home) {
  const Allocation& allocation = waiter.allocation;
  if (allocation.gpu.empty()) return waiter.reply(Lent{std::move(home)});
  const auto client = sessions_.find(allocation.client);
  if (!home->prefers_huge_pages() && client != sessions_.end() && client->second.has_numa_node()) {
    home->PreferNumaNode(static_cast<int>(client->second.numa_node()));
  }
  home->PreferHugePages();
  AddExtent(allocation, std::move(home), std::move(waiter.reply));
}

void Memory::AddExtent(const Allocation& allocation, SegmentRef home, Reply<Lent> reply) {
  if (deps_.gpu_memory_bytes == 0U) return reply(Lent{std::move(home)});
  GpuCache::Request request = {allocation.size_bytes, allocation.affinity, allocation.deadline};
  // With no home, the asker is itself one of the readers.
  request.waits_for_readers = home != nullptr;
  if (const auto client = sessions_.find(allocation.client); client != sessions_.end()) {
    request.client = allocation.client;
    if (client->second.has_free_bytes()) request.free_bytes = client->second.free_bytes();
    client->second.clear_free_bytes();
  }

  // A client may name any number of GPUs that are not there (BOUNDED).
  std::erase_if(gpus_, [](const auto& entry) { return entry.second.is_void(); });
  const auto new_id = [this] { return ++segments_created_; };
  GpuCache& cache = gpus_.try_emplace(allocation.gpu, deps_, allocation.gpu, new_id).first->second;
  cache.Obtain(request, Then<SegmentRef>([this, allocation, lent = Lent{std::move(home)},
                                          reply = std::move(reply)](auto obtained) mutable {
                 if (!obtained.ok()) {
                   lent.host_staging = Finding::Of(obtained.status());
                 } else if ((*obtained)->size_bytes() < allocation.size_bytes) {
                   lent.host_staging =
                       Finding::Of(gpus_.at(allocation.gpu).Shortage(allocation.size_bytes));
                 }
                 if (obtained.ok()) lent.on_gpu = Lend(*std::move(obtained), allocation);
                 NoteHostStaging(allocation, lent.host_staging);
                 reply(std::move(lent));
               }));
}

void Memory::NoteHostStaging(const Allocation& allocation, const std::optional<Finding>& why) {
  const bool is_fault = why && !IsPlanned(*why);
  if (is_fault)
    deps_.monitor.Send(&metrics::Monitor::OnFallback, "host", TextOf(why->problem).code);
  if (!why && last_host_staging_ != Problem::kGpuFull) last_host_staging_.reset();
  if (!why || std::exchange(last_host_staging_, why->problem) == why->problem) return;
  if (is_fault)
    return LogWarning("%s goes to host memory: %s", allocation.purpose, why->ToString());
  LogInfo("%s spills to pinned host memory: %s", allocation.purpose, why->ToString());
}

void Memory::Cache(const BufferRef& buffer) {
  if (const auto cache = gpus_.find(buffer->gpu()); cache != gpus_.end()) cache->second.Add(buffer);
}

void Memory::RevokeWriter(uint64_t segment) {
  const auto found = loans_.find(segment);
  if (found == loans_.end()) return;
  Loan& written = found->second;
  written.allocation.writer.reset();

  // Register the segment now with the NICs that served the last step, since they will probably
  // serve this one.
  for (const Loan& loan : std::views::values(loans_)) {
    if (&loan != &written && loan.allocation.affinity == written.allocation.affinity &&
        loan.allocation.model == written.allocation.model &&
        loan.segment->gpu() == written.segment->gpu()) {
      registrations_.try_emplace(segment, mailbox(), written.segment, *loan.segment);
    }
  }
}

void Memory::PrepareSuccessor(uint64_t segment, int segments_in_loop) {
  const auto found = loans_.find(segment);
  if (!deps_.prepares_segments || found == loans_.end() || !waiters_.empty()) return;
  const Loan& latest = found->second;
  const Allocation& like = latest.allocation;
  if (like.size_bytes < kLeastPreparedBytes) return;
  int count = 0;
  const Loan* oldest = &latest;  // Its pages are in place, and its clients have mapped it.
  for (const Loan& loan : std::views::values(loans_)) {
    if (loan.allocation.affinity != like.affinity || loan.allocation.model != like.model) continue;
    if (loan.segment->gpu() != nullptr) continue;
    ++count;
    if (loan.since < oldest->since) oldest = &loan;
  }
  const auto is_short = [&](const Quotas::Limit& limit) {
    return limit.room_bytes < like.size_bytes;
  };
  if (count < 2 || count >= segments_in_loop || host_.HasOwnSpare(like.size_bytes, like.affinity) ||
      !host_.HasRoomForSpare(like.size_bytes) || host_discards_ > 0 ||
      std::ranges::any_of(quotas_.LimitsOf(like.model), is_short)) {
    return;
  }
  const uint64_t id = ++segments_created_;
  const absl::StatusOr<SegmentRef> made = Segment::Create(id, like.size_bytes);
  if (!made.ok()) return;  // The step's own allocation will report the error.
  host_.AddSpare(*made, like.affinity, Now());
  const auto again = [this, segment, segments_in_loop] {
    deps_.memory.Send(&Memory::PrepareSuccessor, segment, segments_in_loop);
  };
  preparations_.try_emplace(id, mailbox(),
                            Preparation::Spec{*made, oldest->segment, latest.first_writer, again},
                            [this, id] { Discard(host_.DropSpare(id)); });
}

void Memory::Map(SessionId session, const v1::MapRequest& request, Reply<DescriptorMessage> reply) {
  v1::MapResponse response;
  response.set_segment(request.segment());
  for (const uint64_t id : request.mapped()) {
    const auto has_it = [id](const auto& cache) { return cache.second.HasSpare(id); };
    if (!loans_.contains(id) && !host_.HasSpare(id) && std::ranges::none_of(gpus_, has_it)) {
      response.add_gone(id);
    }
  }
  const auto is_mapped = [&](uint64_t id) { return std::ranges::count(request.mapped(), id) > 0; };
  for (const auto& [id, preparation] : preparations_) {
    if (!preparation.ready() || !is_mapped(preparation.predecessor()) || is_mapped(id)) continue;
    v1::MapResponse::Prepared& prepared = *response.add_prepared();
    prepared.set_segment(id);
    prepared.set_follows(preparation.predecessor());
  }
  absl::StatusOr<UniqueFd> fd = Share(session, request, response);
  response.set_error(std::string(fd.status().message()));
  reply(DescriptorMessage{response.SerializeAsString(), fd.ok() ? *std::move(fd) : UniqueFd()});
}

absl::StatusOr<UniqueFd> Memory::Share(SessionId session, const v1::MapRequest& request,
                                       v1::MapResponse& response) const {
  const auto share = [&](const Segment& segment,
                         std::optional<SessionId> writer) -> absl::StatusOr<UniqueFd> {
    response.set_size_bytes(segment.size_bytes());
    response.set_gpu(segment.gpu_uuid());
    if (request.to_pin()) return segment.Share(Access::kReadWrite);
    if (!request.writable()) return segment.Share(Access::kReadOnly);
    if (writer == session) return segment.Share(Access::kReadWrite);
    return FailedPrecondition("segment %d is not this client's to write", segment.id());
  };
  if (const auto loan = loans_.find(request.segment()); loan != loans_.end())
    return share(*loan->second.segment, loan->second.allocation.writer);
  if (const auto early = preparations_.find(request.segment()); early != preparations_.end())
    return share(early->second.segment(), early->second.writer());
  return NotFound("segment %d is not on loan", request.segment());
}

void Memory::Trim(Reply<v1::TrimResponse> reply) {
  v1::TrimResponse response;
  Arena::Segments spares = host_.DropSpares();
  for (GpuCache& cache : std::views::values(gpus_)) {
    std::ranges::move(cache.DropSpares(), std::back_inserter(spares));
  }
  for (const SegmentRef& segment : spares) {
    const uint64_t size = segment->size_bytes();
    segment->gpu() == nullptr ? response.set_host_bytes(response.host_bytes() + size)
                              : response.set_gpu_bytes(response.gpu_bytes() + size);
  }
  Discard(std::move(spares),
          std::move(reply).From<std::vector<bool>>([response](const auto&) { return response; }));
}

void Memory::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  host_.Report(*report.mutable_memory());
  for (const GpuCache& cache : std::views::values(gpus_)) cache.Report(report);
  quotas_.Report(report);
  reply(std::move(report));
}

void Memory::Serve() {
  absl::Time next_look = Now() + kSurveyInterval;
  const Waiter* in_turn = nullptr;
  waiters_.remove_if([&](Waiter& waiter) {
    if (waiter.reply.abandoned()) return true;
    EndTurnIfDue(waiter);
    waiter.yields = in_turn != nullptr && MustYield(waiter, *in_turn);
    auto obtained = waiter.yields ? std::nullopt : TryToObtain(waiter.allocation);
    if (obtained && obtained->ok()) {
      OnHome(waiter, Lend(**obtained, waiter.allocation));
    } else if (obtained) {
      waiter.reply(obtained->status());
    } else if (Now() >= waiter.allocation.deadline) {
      waiter.reply(Shortage(waiter.allocation));
    } else {
      next_look = std::min(next_look, waiter.allocation.deadline);
      if (waiter.turn) in_turn = &waiter;
    }
    return !waiter.reply.pending();
  });
  if (waiters_.empty()) return;
  wait_timer_ = At(next_look, [this] { Serve(); });
  ListEvictable();
}

// A request yields for at most half of its timeout, so that a turn never makes it fail.
bool Memory::MustYield(const Waiter& waiter, const Waiter& in_turn) const {
  const Allocation& wanted = waiter.allocation;
  if (Now() - waiter.since >= wanted.deadline - Now()) return false;
  return std::ranges::any_of(LimitsOf(in_turn.allocation), [&](const Quotas::Limit& limit) {
    return limit.Covers(wanted.model) &&
           limit.room_bytes < in_turn.allocation.size_bytes + wanted.size_bytes;
  });
}

// Turns must end, because the memory may be held by a stopped client, or by one that is waiting for
// a request that yields.
void Memory::EndTurnIfDue(Waiter& waiter) {
  if (!waiter.turn || Now() < waiter.turn->end) return;
  next_turn_ = Now() + waiter.turn->length;
  waiter.overtaken_since = Now();
  waiter.turn.reset();
}

void Memory::GiveTurn(const EvictionCandidates& candidates) {
  const auto has_turn = [](const Waiter& waiter) { return waiter.turn.has_value(); };
  if (Now() < next_turn_ || std::ranges::any_of(waiters_, has_turn)) return;
  Waiter* next = nullptr;
  for (Waiter& waiter : waiters_) {
    const bool is_earlier = next == nullptr || waiter.overtaken_since < next->overtaken_since;
    if (is_earlier && IsOnlyOvertaken(waiter, candidates)) next = &waiter;
  }
  if (next == nullptr) return;
  const absl::Duration length = std::clamp(2 * (Now() - next->since), kShortestTurn, kLongestTurn);
  next->turn = Turn{Now() + length, length};
}

// Whether the request would fit after evictions, once the requests that overtook it had finished.
bool Memory::IsOnlyOvertaken(const Waiter& waiter, const EvictionCandidates& candidates) const {
  std::set<uint64_t> passing;
  for (const auto& [id, loan] : loans_) {
    if (loan.since > waiter.overtaken_since && !loan.allocation.writer) passing.insert(id);
  }
  for (const uint64_t id : candidates.kept_segments) passing.erase(id);
  for (const EvictionCandidates::Evictable& item : candidates.evictable) {
    if (MayEvict(waiter.allocation, item))
      passing.insert(item.segments.begin(), item.segments.end());
  }
  return std::ranges::all_of(LimitsOf(waiter.allocation), [&](const Quotas::Limit& limit) {
    uint64_t room_bytes = limit.room_bytes;
    for (const auto& [id, loan] : loans_) {
      if (passing.contains(id) && loan.segment->gpu() == nullptr &&
          limit.Covers(loan.allocation.model))
        room_bytes += loan.segment->size_bytes();
    }
    return room_bytes >= waiter.allocation.size_bytes;
  });
}

std::optional<absl::StatusOr<SegmentRef>> Memory::TryToObtain(const Allocation& allocation) {
  const uint64_t size_bytes = allocation.size_bytes;
  for (const Quotas::Limit& limit : quotas_.LimitsOf(allocation.model)) {
    if (size_bytes > limit.room_bytes) return std::nullopt;
  }
  if (SegmentRef spare = host_.TakeSpare(size_bytes, allocation.affinity)) return spare;
  if (size_bytes > host_.room_bytes()) return std::nullopt;
  Discard(host_.Reserve(size_bytes));
  // Under a cgroup limit, old pages must be freed before new ones are taken.
  if (deps_.owns_pages && host_discards_ > 0) {
    host_.Release(size_bytes);
    return std::nullopt;
  }
  absl::StatusOr<SegmentRef> made = Segment::Create(++segments_created_, size_bytes);
  if (!made.ok()) host_.Release(size_bytes);
  return made;
}

SegmentRef Memory::Lend(SegmentRef segment, Allocation allocation) {
  if (segment->gpu() == nullptr) quotas_.Charge(allocation.model, allocation.size_bytes);
  if (auto prepared = preparations_.extract(segment->id())) prepared.mapped().Replace();
  const std::optional<SessionId> writer = allocation.writer;
  loans_[segment->id()] = {segment, std::move(allocation), Now(), writer};
  Segment* lent = segment.get();
  return {lent, [memory = deps_.memory, owner = std::move(segment)](Segment* returned) mutable {
            const uint64_t id = returned->id();
            owner.reset();
            memory.Send(&Memory::TakeBack, id);
          }};
}

void Memory::TakeBack(uint64_t id) {
  registrations_.erase(id);
  auto [segment, allocation, since, first_writer] = std::move(loans_.extract(id).mapped());
  // A writer's GPU kernels can outlive its socket, so a segment that it never sealed is not reused
  // (PINNED).
  const bool reusable = !allocation.writer || allocation.gpu.empty();
  if (segment->gpu() != nullptr) {
    GpuCache& cache = gpus_.at(allocation.gpu);
    return Discard(cache.TakeBack(std::move(segment), allocation.affinity, reusable));
  }
  quotas_.Refund(allocation.model, allocation.size_bytes);
  if (reusable) {
    host_.TakeBack(std::move(segment), allocation.affinity, Now());
  } else {
    host_.Release(segment->size_bytes());
    Arena::Segments unsafe;
    unsafe.push_back(std::move(segment));
    Discard(std::move(unsafe));
  }
  Serve();
  DiscardSurplus();
}

void Memory::Discard(Arena::Segments segments, Reply<std::vector<bool>> done) {
  std::vector<Reply<bool>> replies = Gather(segments.size(), std::move(done));
  for (size_t i = 0; i < segments.size(); ++i) {
    preparations_.erase(segments[i]->id());
    const Work kind = gpu::WorkOn(*segments[i], Work::kBlocking);
    const size_t on_host = segments[i]->gpu() == nullptr ? 1 : 0;
    host_discards_ += on_host;
    Reply<void> discarded =
        Then<void>([this, on_host, reply = std::move(replies[i])](const absl::Status&) mutable {
          host_discards_ -= on_host;
          reply(true);
          Serve();
        });
    runtime().Offload(
        kind, [segment = std::move(segments[i]), discarded = std::move(discarded)]() mutable {
          std::exchange(segment, nullptr)->Discard();
          discarded(absl::OkStatus());
        });
  }
}

void Memory::DiscardSurplus() {
  Discard(host_.DropSurplus(Now()));
  if (const auto due = host_.surplus_due()) surplus_timer_ = At(*due, [this] { DiscardSurplus(); });
}

void Memory::ListEvictable() {
  if (std::exchange(listing_evictable_, true)) return;
  std::vector<Reply<EvictionCandidates>> replies = Gather(
      listers_.size(),
      IfOk<std::vector<EvictionCandidates>>([this](const auto& all) { OnEvictableListed(all); }));
  for (size_t i = 0; i < listers_.size(); ++i) listers_[i](std::move(replies[i]));
}

void Memory::OnEvictableListed(const std::vector<EvictionCandidates>& owners) {
  listing_evictable_ = false;
  EvictionCandidates all;
  for (const EvictionCandidates& owner : owners) {
    std::ranges::copy(owner.evictable, std::back_inserter(all.evictable));
    std::ranges::copy(owner.blockers, std::back_inserter(all.blockers));
    std::ranges::copy(owner.kept_segments, std::back_inserter(all.kept_segments));
  }
  blockers_ = std::move(all.blockers);
  std::ranges::stable_partition(all.evictable, &EvictionCandidates::Evictable::is_over);
  GiveTurn(all);
  for (const Waiter& waiter : waiters_) {
    if (waiter.reply.abandoned() || waiter.yields) continue;
    if (MakeRoom(waiter.allocation, LimitsOf(waiter.allocation), all.evictable)) return;
  }
}

// Narrowest first. The last limit is the node's budget.
std::vector<Quotas::Limit> Memory::LimitsOf(const Allocation& allocation) const {
  std::vector<Quotas::Limit> limits = quotas_.LimitsOf(allocation.model);
  limits.push_back({.bytes = host_.budget_bytes(), .room_bytes = host_.room_bytes()});
  return limits;
}

absl::Status Memory::Shortage(const Allocation& allocation) const {
  const std::vector<Quotas::Limit> limits = LimitsOf(allocation);
  const Quotas::Limit& limit =
      *std::find_if(limits.begin(), limits.end() - 1,
                    [&](const auto& quota) { return quota.room_bytes < allocation.size_bytes; });
  const bool is_quota = &limit != &limits.back();
  std::vector<std::string> uses;
  for (const auto& [id, loan] : loans_) {
    if (loan.segment->gpu() != nullptr || !limit.Covers(loan.allocation.model)) continue;
    uses.push_back(absl::StrCat(FormatBytes(loan.segment->size_bytes()), " for ",
                                loan.allocation.purpose, " in namespace ",
                                Quote(loan.allocation.model.name_space)));
  }
  return ResourceExhausted(
      "timed out waiting for %s of memory on node %s, where %s of %s is in use: %s.%s "
      "Raise %s, or release or remove what is in the way; `rdmactl ls --all` lists it",
      FormatBytes(allocation.size_bytes), Quote(deps_.node_name),
      FormatBytes(is_quota ? limit.bytes - limit.room_bytes : host_.lent_bytes()),
      is_quota ? limit.Describe() : absl::StrCat("the ", FormatBytes(limit.bytes), " budget"),
      ListSome(uses, 4),
      blockers_.empty() ? "" : absl::StrCat(" In the way: ", ListSome(blockers_, 4), "."),
      is_quota ? "--memory-quota" : "--host-memory");
}

}  // namespace rdmad::memory
