#include "daemon/store/memory.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad {
namespace {

constexpr size_t kMaxFreeSegments = 1024;
constexpr absl::Duration kSurveyInterval = absl::Milliseconds(50);

// A training loop leaves about one version's worth free between steps. More than is in use, for
// this long, is left over from something else.
constexpr absl::Duration kSurplusLifetime = absl::Minutes(10);

uint64_t SegmentSizeFor(uint64_t size_bytes) {
  return RoundUp(std::max<uint64_t>(size_bytes, 1), kPageBytes);
}

}  // namespace

Memory::Memory(const NodeContext& context, std::vector<Surveyor> surveyors)
    : Actor(context.memory),
      context_(context),
      budget_bytes_(context.config.host_memory_bytes),
      surveyors_(std::move(surveyors)) {}

void Memory::Allocate(Allocation allocation, Reply<SegmentRef> reply) {
  allocation.size_bytes = SegmentSizeFor(allocation.size_bytes);
  if (allocation.size_bytes > budget_bytes_) {
    return reply(ResourceExhausted(
        "it needs %s of memory on node %s, whose whole budget is %s; raise --host-memory",
        FormatBytes(allocation.size_bytes), Quote(context_.config.name),
        FormatBytes(budget_bytes_)));
  }
  waiters_.push_back({std::move(allocation), std::move(reply)});
  Serve();
}

void Memory::RevokeWriter(uint64_t segment) {
  if (const auto loan = loans_.find(segment); loan != loans_.end()) {
    loan->second.allocation.writer.reset();
  }
}

void Memory::Map(SessionId session, const v1::MapRequest& request, Reply<DescriptorMessage> reply) {
  v1::MapResponse response;
  response.set_segment(request.segment());
  for (const uint64_t id : request.mapped()) {
    const auto is_it = [id](const FreeSegment& free) { return free.segment->id() == id; };
    if (!loans_.contains(id) && std::ranges::none_of(free_, is_it)) response.add_gone(id);
  }

  absl::StatusOr<UniqueFd> fd = NotFound("segment %d is not on loan", request.segment());
  if (const auto loan = loans_.find(request.segment()); loan != loans_.end()) {
    if (!request.writable()) {
      fd = loan->second.segment->Share(Access::kReadOnly);
    } else if (loan->second.allocation.writer == session) {
      fd = loan->second.segment->Share(Access::kReadWrite);
    } else {
      fd = FailedPrecondition("segment %d is not this client's to write", request.segment());
    }
  }
  response.set_error(std::string(fd.status().message()));
  reply(DescriptorMessage{response.SerializeAsString(), fd.ok() ? *std::move(fd) : UniqueFd()});
}

void Memory::Trim() {
  while (!free_.empty()) DiscardOldestFree();
}

void Memory::Report(Reply<StatusReport> reply) {
  StatusReport report;
  StatusReport::Memory& memory = *report.mutable_memory();
  memory.set_budget_bytes(budget_bytes_);
  memory.set_used_bytes(lent_bytes_);
  memory.set_free_bytes(free_bytes_);
  memory.set_segments(loans_.size() + free_.size());
  reply(std::move(report));
}

// Any waiter that fits is served, so that one which cannot be does not hold up the rest (ALONE).
void Memory::Serve() {
  absl::Time next_look = Now() + kSurveyInterval;
  waiters_.remove_if([&](Waiter& waiter) {
    if (waiter.reply.abandoned()) return true;
    if (auto obtained = TryToObtain(waiter.allocation)) {
      waiter.reply(obtained->ok() ? Lend(**obtained, waiter.allocation) : *obtained);
    } else if (Now() >= waiter.allocation.deadline) {
      waiter.reply(Shortage(waiter.allocation));
    } else {
      next_look = std::min(next_look, waiter.allocation.deadline);
    }
    return !waiter.reply.pending();
  });
  if (waiters_.empty()) return;
  wait_timer_ = At(next_look, [this] { Serve(); });
  Survey();
}

std::optional<absl::StatusOr<SegmentRef>> Memory::TryToObtain(const Allocation& allocation) {
  // Of those that waste at most an eighth: its own, then the tightest fit, then the warmest.
  const uint64_t size_bytes = allocation.size_bytes;
  const auto cost = [&](const FreeSegment& free) {
    return std::pair(free.affinity != allocation.affinity, free.segment->size_bytes());
  };
  auto best = free_.end();
  for (auto it = free_.begin(); it != free_.end(); ++it) {
    const uint64_t size = it->segment->size_bytes();
    if (size < size_bytes || size > size_bytes + (size_bytes / 8)) continue;
    if (best == free_.end() || cost(*it) <= cost(*best)) best = it;
  }
  if (best != free_.end()) {
    SegmentRef segment = std::move(best->segment);
    free_.erase(best);
    free_bytes_ -= segment->size_bytes();
    return segment;
  }
  if (size_bytes > budget_bytes_ - lent_bytes_) return std::nullopt;
  while (size_bytes > budget_bytes_ - lent_bytes_ - free_bytes_) DiscardOldestFree();
  return Segment::Create(++segments_created_, size_bytes);
}

SegmentRef Memory::Lend(SegmentRef segment, Allocation allocation) {
  lent_bytes_ += segment->size_bytes();
  loans_[segment->id()] = {segment, std::move(allocation)};
  Segment* lent = segment.get();
  return {lent, [memory = context_.memory, owner = std::move(segment)](Segment* returned) mutable {
            const uint64_t id = returned->id();
            owner.reset();
            memory.Send(&Memory::TakeBack, id);
          }};
}

void Memory::TakeBack(uint64_t id) {
  auto [segment, allocation] = std::move(loans_.extract(id).mapped());
  lent_bytes_ -= segment->size_bytes();
  free_bytes_ += segment->size_bytes();
  free_.push_back({std::move(segment), Now(), allocation.affinity});
  Serve();
  DiscardSurplus();
}

void Memory::DiscardOldestFree() {
  SegmentRef segment = std::move(free_.front().segment);
  free_.pop_front();
  free_bytes_ -= segment->size_bytes();
  runtime().Offload(Work::kBlocking, [segment = std::move(segment)] { segment->Discard(); });
}

void Memory::DiscardSurplus() {
  while (free_.size() > kMaxFreeSegments) DiscardOldestFree();
  while (free_bytes_ > lent_bytes_) {
    const absl::Time due = free_.front().since + kSurplusLifetime;
    if (Now() < due) {
      surplus_timer_ = At(due, [this] { DiscardSurplus(); });
      return;
    }
    DiscardOldestFree();
  }
}

void Memory::Survey() {
  if (std::exchange(surveying_, true)) return;
  std::vector<Reply<Holdings>> replies = Gather(
      surveyors_.size(), IfOk<std::vector<Holdings>>([this](const auto& all) { OnSurvey(all); }));
  for (size_t i = 0; i < surveyors_.size(); ++i) surveyors_[i](std::move(replies[i]));
}

void Memory::OnSurvey(const std::vector<Holdings>& owners) {
  surveying_ = false;
  blockers_.clear();
  std::vector<Holdings::Evictable> evictable;
  uint64_t evictable_bytes = 0;
  for (const Holdings& owner : owners) {
    blockers_.insert(blockers_.end(), owner.blockers.begin(), owner.blockers.end());
    evictable.insert(evictable.end(), owner.evictable.begin(), owner.evictable.end());
  }
  for (const Holdings::Evictable& item : evictable) evictable_bytes += item.size_bytes;

  // Nothing is given up for a request that would fail all the same.
  uint64_t room = budget_bytes_ - lent_bytes_;
  const auto helped = std::ranges::find_if(waiters_, [&](const Waiter& waiter) {
    return !waiter.reply.abandoned() && waiter.allocation.size_bytes <= room + evictable_bytes;
  });
  if (helped == waiters_.end()) return;
  for (auto item = evictable.begin(); room < helped->allocation.size_bytes; ++item) {
    item->evict();
    room += item->size_bytes;
  }
}

absl::Status Memory::Shortage(const Allocation& allocation) const {
  std::vector<std::string> uses;
  uses.reserve(loans_.size());
  for (const auto& [id, loan] : loans_) {
    uses.push_back(
        absl::StrCat(FormatBytes(loan.segment->size_bytes()), " for ", loan.allocation.purpose));
  }
  return ResourceExhausted(
      "timed out waiting for %s of memory on node %s, where %s of the %s budget is in use: %s.%s "
      "Raise --host-memory, or release or remove what is in the way",
      FormatBytes(allocation.size_bytes), Quote(context_.config.name), FormatBytes(lent_bytes_),
      FormatBytes(budget_bytes_), ListSome(uses, 4),
      blockers_.empty() ? "" : absl::StrCat(" In the way: ", ListSome(blockers_, 4), "."));
}

}  // namespace rdmad
