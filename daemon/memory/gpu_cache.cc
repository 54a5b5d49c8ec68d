#include "daemon/memory/gpu_cache.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/gpu/gpus.h"
#include "daemon/gpu/shares.h"

namespace rdmad::memory {
namespace {

// Starting CUDA on a large node takes some seconds. A driver that takes longer may have hung.
constexpr absl::Duration kGpuPatience = absl::Seconds(30);

// How long a request waits for readers to release an extent. In a fast loop, the last step's
// readers are just finishing, and spilling a whole budget would take several times as long.
constexpr absl::Duration kReaderPatience = absl::Milliseconds(50);
constexpr absl::Duration kReaderInterval = absl::Milliseconds(2);

// How often the cache checks the GPU's free memory, and looks for something to write back.
constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);

// A write-back would share the GPU's PCIe link with the NIC, so readers are given time to begin.
constexpr absl::Duration kWriteBackDelay = absl::Milliseconds(200);
constexpr absl::Duration kPauseAfterFailure = absl::Seconds(10);

// An extent of part of a buffer must be at least `budget / kBudgetsOfLeastExtent`. Less is not
// worth splitting the buffer for.
constexpr uint64_t kBudgetsOfLeastExtent = 16;

uint64_t Less(uint64_t bytes, uint64_t taken_bytes) { return bytes - std::min(bytes, taken_bytes); }
uint64_t WholePages(uint64_t bytes) { return bytes - (bytes % kGpuPageBytes); }

}  // namespace

// What a request could get. Memory that the daemon could free does not count, because the GPU gets
// it back only once the clients have unmapped it too.
struct GpuCache::Survey {
  uint64_t fresh_bytes = 0;  // The size of a new segment, if idle extents were evicted.
  uint64_t least_bytes = 0;  // A reused segment in [least_bytes, most_bytes] is good enough.
  uint64_t most_bytes = 0;
  BufferRef oldest_idle;
  BufferRef oldest_suitable;  // The oldest idle extent within those bounds.
  bool readers_hold_more = false;
};

GpuCache::GpuCache(const Dependencies& deps, std::string uuid, std::function<uint64_t()> new_id)
    : Activity(deps.memory.mailbox()),
      deps_(deps),
      uuid_(std::move(uuid)),
      new_id_(std::move(new_id)) {}

// ---- Making extents

void GpuCache::Obtain(const Request& request, Reply<SegmentRef> reply) {
  if (request.client) clients_.insert(*request.client);
  // Use the client's measurement. The daemon has no CUDA context yet, and making one to ask the
  // driver would take the very memory that may be lacking.
  if (request.free_bytes && (!arena_ || held_bytes() == 0)) free_bytes_ = request.free_bytes;

  const auto waiter = waiters_.insert(waiters_.end(), {request, std::move(reply), Now()});
  waiter->request.size_bytes = RoundUp(std::max<uint64_t>(request.size_bytes, 1), kGpuPageBytes);
  const absl::Time give_up = std::min(changing_since_.value_or(Now()) + kGpuPatience,
                                      Now() + ((request.deadline - Now()) / 2));
  waiter->patience = At(give_up, [this, waiter] {
    const absl::Duration waited = Now() - std::min(waiter->since, changing_since_.value_or(Now()));
    // A call with little time left is no sign that the GPU has failed.
    const absl::StatusCode code = waited < kGpuPatience ? absl::StatusCode::kResourceExhausted
                                                        : absl::StatusCode::kDeadlineExceeded;
    waiter->reply(Explain({code, "CUDA did not answer within " + FormatSeconds(waited)}));
    waiters_.erase(waiter);
  });
  Serve();
}

void GpuCache::Serve() {
  while (!changing_since_ && !waiters_.empty()) {
    if (!arena_) return Find();
    if (!waiters_.front().reply.abandoned() && !Try(waiters_.front())) return;
    waiters_.pop_front();
  }
  WatchLater();
}

void GpuCache::Find() {
  changing_since_ = Now();
  Offload(
      Work::kGpu, [gpus = deps_.gpus, uuid = uuid_] { return gpus->Find(uuid); },
      Then<GpuInfo>([this](const absl::StatusOr<GpuInfo>& info) {
        changing_since_.reset();
        if (!info.ok()) return Refuse(info.status());
        total_bytes_ = info->memory_bytes;
        context_bytes_ = gpu::ContextBytes(total_bytes_);
        arena_.emplace(gpu::GpuBudget(deps_.gpu_memory_bytes, total_bytes_));
        Serve();
      }));
}

// Returns whether the waiter has been answered. If not, Try runs again later.
bool GpuCache::Try(Waiter& waiter) {
  if (!health_.ok() && held_bytes() > 0) {
    waiter.reply(Explain(health_));
    return true;
  }
  const uint64_t wanted_bytes = waiter.request.size_bytes;
  const Survey survey = TakeSurvey(wanted_bytes);
  if (SegmentRef spare =
          arena_->TakeSpare(survey.least_bytes, survey.most_bytes, waiter.request.affinity)) {
    waiter.reply(std::move(spare));
    return true;
  }
  const bool is_within_budget = survey.fresh_bytes <= arena_->room_bytes();
  const bool has_room_for_all = is_within_budget && survey.fresh_bytes == wanted_bytes;
  if (!has_room_for_all && survey.oldest_suitable != nullptr) {
    Evict(survey.oldest_suitable);
  } else if (survey.readers_hold_more && waiter.request.waits_for_readers &&
             Now() < waiter.since + kReaderPatience) {
    retry_ = After(kReaderInterval, [this] { Serve(); });
  } else if (survey.fresh_bytes < survey.least_bytes) {
    waiter.reply(Shortage(wanted_bytes));
    // Drop spares that are too small, since they may block the next step's segment. A larger spare
    // belongs to another client.
    if (arena_->spare_bytes() > 0 && arena_->spare_bytes() < wanted_bytes) Resize(DropSpares(), 0);
    return true;
  } else if (!is_within_budget) {
    Evict(survey.oldest_idle);
  } else {
    const bool has_room_beside_spares =
        has_room_for_all && arena_->spare_bytes() + wanted_bytes <= arena_->room_bytes();
    Resize(has_room_beside_spares ? Arena::Segments() : DropSpares(), survey.fresh_bytes);
  }
  return false;
}

GpuCache::Survey GpuCache::TakeSurvey(uint64_t wanted_bytes) {
  Survey survey = {.most_bytes = wanted_bytes + (wanted_bytes / 8)};
  std::vector<std::pair<BufferRef, uint64_t>> idle;
  uint64_t idle_bytes = 0;
  uint64_t largest_idle = 0;
  uint64_t largest_held = 0;
  cached_.remove_if([&](const Cached& cached) {
    BufferRef buffer = cached.buffer.lock();
    const auto [size, is_held] = buffer == nullptr ? Buffer::Occupancy() : buffer->MeasureExtent();
    if (size == 0) return true;
    if (cached.has_failed && Now() < cached.write_back_from) return false;
    uint64_t& largest = is_held ? largest_held : largest_idle;
    if (size <= survey.most_bytes) largest = std::max(largest, std::min(size, wanted_bytes));
    if (is_held) return false;
    idle.emplace_back(std::move(buffer), size);
    idle_bytes += size;
    return false;
  });

  survey.fresh_bytes =
      WholePages(std::min({wanted_bytes, arena_->room_bytes() + idle_bytes, FreshBytes()}));
  const uint64_t best_bytes = std::max(survey.fresh_bytes, largest_idle);
  const uint64_t least_split =
      std::max(kGpuPageBytes, arena_->budget_bytes() / kBudgetsOfLeastExtent);
  survey.least_bytes = best_bytes == wanted_bytes
                           ? wanted_bytes
                           : std::min(wanted_bytes, std::max(least_split, best_bytes / 9 * 8));
  survey.readers_hold_more = largest_held > best_bytes;
  for (const auto& [buffer, size] : idle) {
    if (survey.oldest_idle == nullptr) survey.oldest_idle = buffer;
    if (survey.oldest_suitable == nullptr && size >= survey.least_bytes &&
        size <= survey.most_bytes)
      survey.oldest_suitable = buffer;
  }
  return survey;
}

// How much the GPU itself has room for, ignoring the budget.
uint64_t GpuCache::FreshBytes() const {
  const uint64_t context_bytes = held_bytes() == 0 ? context_bytes_ : 0;
  return Less(free_bytes_.value_or(UINT64_MAX), gpu::Headroom(total_bytes_) + context_bytes);
}

// Frees `dropped`, creates a spare of up to `create_bytes`, and measures the free memory.
void GpuCache::Resize(Arena::Segments dropped, uint64_t create_bytes) {
  changing_since_ = Now();
  auto change = [gpus = deps_.gpus, uuid = uuid_, dropped = std::move(dropped), create_bytes,
                 id = create_bytes == 0 ? 0 : new_id_(),
                 headroom = gpu::Headroom(total_bytes_)]() mutable -> absl::StatusOr<Change> {
    RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<Gpu> gpu, gpus->Open(uuid));
    dropped.clear();  // After Open, or freeing them might destroy the context.
    RDMAD_ASSIGN_OR_RETURN(const uint64_t free_bytes, gpu->context().FreeBytes());
    const uint64_t size_bytes = WholePages(std::min(create_bytes, Less(free_bytes, headroom)));
    if (size_bytes == 0) return Change{nullptr, free_bytes};
    RDMAD_ASSIGN_OR_RETURN(SegmentRef made, Segment::CreateOnGpu(id, size_bytes, gpu));
    return Change{std::move(made), free_bytes - size_bytes};
  };
  const uint64_t affinity = create_bytes == 0 ? 0 : waiters_.front().request.affinity;
  Offload(Work::kGpu, std::move(change),
          Then<Change>([this, create_bytes, affinity](absl::StatusOr<Change> changed) {
            changing_since_.reset();
            if (changed.ok() || create_bytes == 0) health_ = changed.status();
            if (!changed.ok()) return create_bytes > 0 ? Refuse(changed.status()) : Serve();
            // The context itself used up the free memory. Raise the estimate of its size, so that
            // it is not made in vain at every step.
            if (create_bytes > 0 && changed->made == nullptr && held_bytes() == 0) {
              context_bytes_ = std::max(context_bytes_,
                                        std::min(Less(free_bytes_.value_or(0), changed->free_bytes),
                                                 gpu::Headroom(total_bytes_)));
            }
            free_bytes_ = changed->free_bytes;
            if (changed->made != nullptr)
              arena_->AddSpare(std::move(changed->made), affinity, Now());
            Serve();
          }));
}

// Drops the buffer's extent. The segment has become a spare by the time that Serve runs again.
void GpuCache::Evict(const BufferRef& buffer) {
  changing_since_ = Now();
  Offload(
      Work::kGpu, [buffer] { return buffer->DropExtent(); },
      Then<void>([this, weak = std::weak_ptr(buffer)](const absl::Status& result) {
        changing_since_.reset();
        OnWrittenBack(weak, result);
        Serve();
      }));
}

void GpuCache::Refuse(const absl::Status& error) {
  if (!waiters_.empty()) {
    waiters_.front().reply(Explain(error));
    waiters_.pop_front();
  }
  Serve();
}

absl::Status GpuCache::Shortage(uint64_t size_bytes) const {
  const bool is_budget = arena_->room_bytes() < FreshBytes();
  return Explain(
      is_budget ? ResourceExhausted("there is no room for all of %s in the %s budget",
                                    FormatBytes(size_bytes), FormatBytes(arena_->budget_bytes()))
                : ResourceExhausted(
                      "there is no room for all of %s: %s is free, and the daemon leaves %s",
                      FormatBytes(size_bytes), FormatBytes(free_bytes_.value_or(0)),
                      FormatBytes(gpu::Headroom(total_bytes_))));
}

absl::Status GpuCache::Explain(const absl::Status& error) const {
  const std::string where =
      absl::StrFormat("%s on node %s", Printable(uuid_), Quote(deps_.node_name));
  return ExplainGpuRefusal(WithContext(error, where)).ToError();
}

// ---- Giving up extents

Arena::Segments GpuCache::TakeBack(SegmentRef segment, uint64_t affinity, bool reusable) {
  Arena::Segments dropped;
  if (reusable) {
    arena_->TakeBack(std::move(segment), affinity, Now());
  } else {
    arena_->Release(segment->size_bytes());
    dropped.push_back(std::move(segment));
  }
  return dropped;
}

Arena::Segments GpuCache::DropSpares() { return arena_ ? arena_->DropSpares() : Arena::Segments(); }

void GpuCache::Add(const BufferRef& buffer) {
  cached_.push_back({buffer, Now() + kWriteBackDelay});
}

void GpuCache::OnSessionClosed(SessionId session) {
  if (clients_.erase(session) == 0 || !clients_.empty()) return;
  free_bytes_.reset();
  if (watch_) Watch();  // The next job may be starting.
}

void GpuCache::WatchLater() {
  if (!watch_ && arena_ && held_bytes() > 0) watch_ = After(kWatchInterval, [this] { Watch(); });
}

void GpuCache::Watch() {
  watch_.reset();
  if (held_bytes() == 0) return;
  WatchLater();
  if (changing_since_ || !waiters_.empty()) return;
  const BufferRef oldest_idle = TakeSurvey(0).oldest_idle;
  if (!MustShrink()) {
    WriteBack();
    Resize(arena_->DropSurplus(Now()), 0);
  } else if (arena_->spare_bytes() == 0 && oldest_idle != nullptr) {
    Evict(oldest_idle);
  } else {
    Resize(DropSpares(), 0);
  }
}

bool GpuCache::MustShrink() const {
  return clients_.empty() || !health_.ok() ||
         free_bytes_.value_or(UINT64_MAX) < gpu::LowWaterBytes(total_bytes_);
}

// Writes back one batch after another, until a reader holds the extent.
void GpuCache::WriteBack() {
  if (writing_back_) return;
  for (const Cached& cached : cached_) {
    const BufferRef buffer = cached.buffer.lock();
    if (buffer == nullptr || Now() < cached.write_back_from || buffer->IsAllAtHome() ||
        buffer->MeasureExtent().is_held) {
      continue;
    }
    writing_back_ = true;
    return Offload(
        Work::kGpu, [buffer] { return buffer->WriteBackSome(); },
        Then<void>([this, weak = cached.buffer](const absl::Status& result) {
          writing_back_ = false;
          OnWrittenBack(weak, result);
          WriteBack();
        }));
  }
}

void GpuCache::OnWrittenBack(const std::weak_ptr<Buffer>& buffer, const absl::Status& result) {
  for (Cached& cached : cached_) {
    if (cached.buffer.owner_before(buffer) || buffer.owner_before(cached.buffer)) continue;
    if (!std::exchange(cached.has_failed, !result.ok()) && !result.ok()) {
      LogWarning("cannot copy weights to host memory, so they stay on their GPU: %s",
                 Finding::Of(result).ToString());
    }
    if (!result.ok()) cached.write_back_from = Now() + kPauseAfterFailure;
  }
}

void GpuCache::Report(metrics::StatusReport& report) const {
  if (!arena_) return;
  metrics::StatusReport::Memory& memory = *report.add_gpus();
  memory.set_gpu(uuid_);
  arena_->Report(memory);
}

}  // namespace rdmad::memory
