#include "daemon/engine/read_engine.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "common/status.h"
#include "daemon/engine/tuning.h"
#include "transports/finding.h"

namespace rdmad::engine {
namespace {

// The most jobs that one engine gives the workers at once. The rest wait in the engine, so that
// other work gets its turn (ALONE).
constexpr size_t kMostWorkers = 64;

constexpr size_t kSlotsAtOnce = 2;

std::vector<Striper::Rail> GuessesOf(const std::vector<ReadEngine::Rail>& rails) {
  std::vector<Striper::Rail> guesses;
  guesses.reserve(rails.size());
  for (const ReadEngine::Rail& rail : rails) guesses.push_back(rail.guess);
  return guesses;
}

bool IsInSlot(const Offer& offer) {
  return offer.region != nullptr && offer.region->hold.use_count() > 0;
}

void Complete(gpu::Gpus& gpus, std::span<Arrival> arrivals) {
  try {
    arrivals.front().awaits_gpu() ? CompleteOnGpu(gpus, arrivals)
                                  : CompleteOnHost(arrivals.front());
  } catch (const std::exception& error) {
    for (Arrival& arrival : arrivals) arrival.result = Internal("exception: %s", error.what());
  }
}

}  // namespace

ReadEngine::ReadEngine(Runtime& runtime, std::shared_ptr<gpu::Gpus> gpus, Spec spec,
                       Reply<Report> done)
    : runtime_(runtime),
      gpus_(std::move(gpus)),
      spec_(std::move(spec)),
      extents_(spec_.buffer->Hold()),
      striper_(GuessesOf(spec_.rails)),
      share_(spec_.shares),
      unoffered_bytes_(spec_.total_bytes),
      credit_bytes_(spec_.needs_credit ? 0 : UINT64_MAX),
      arrived_bytes_(spec_.rails.size()),
      done_(std::move(done)) {}

ReadEngine::~ReadEngine() { spec_.on_destroyed(Measure()); }

// ---- From the actor

void ReadEngine::Add(std::vector<Offer> offers) {
  const MutexLock lock(mutex_);
  if (state_ == State::kStopped) return;
  for (Offer& offer : offers) {
    unoffered_bytes_ -= offer.piece->piece->size_bytes;
    queued_bytes_ += offer.wire_bytes();
    Queue& queue = queues_[offer.region == nullptr ? 0 : offer.region->rails];
    queue.size_bytes += offer.wire_bytes();
    queue.offers.push_back(std::move(offer));
  }
  Step();
}

void ReadEngine::OpenWindow(size_t index, Registrar::Registered registered) {
  const MutexLock lock(mutex_);
  windows_[index] = std::move(registered);
  Step();
}

void ReadEngine::Credit(uint64_t bytes, Reply<void> spent) {
  const MutexLock lock(mutex_);
  credit_bytes_ += bytes;
  spent_ = std::move(spent);
  Step();
}

void ReadEngine::WhenHungry(Reply<void> reply) {
  const MutexLock lock(mutex_);
  hungry_ = std::move(reply);
  Step();
}

void ReadEngine::Finish() {
  const MutexLock lock(mutex_);
  state_ = std::max(state_, State::kFinishing);
  Step();
}

void ReadEngine::Stop() {
  const MutexLock lock(mutex_);
  Halt();
  Step();
}

ReadEngine::Tally ReadEngine::Measure() const {
  const MutexLock lock(mutex_);
  Tally tally;
  for (size_t rail = 0; rail < arrived_bytes_.size(); ++rail) {
    tally.push_back({arrived_bytes_[rail], striper_.MeasuredSpeed(rail)});
  }
  return tally;
}

RailSet ReadEngine::busy_rails() const {
  const MutexLock lock(mutex_);
  return striper_.busy();
}

// ---- Reading

void ReadEngine::Step() {
  if (!spec_.rails.front().fills_cache) {  // TCP's congestion control shares the link by itself.
    const bool wants_none = state_ == State::kStopped || queued_bytes_ == 0;
    const uint64_t factor = spec_.feed->is_awaited ? kWeightOfAwaited : 1;
    share_bytes_ = share_.Claim(wants_none ? 0 : factor * spec_.feed->weight,
                                spec_.ports * kSharedBytesOfPort);
  }
  StartReads();
  slots_.clear();
  if (state_ == State::kStopped) {
    queues_.clear();
    queued_bytes_ = 0;
  }
  std::erase_if(queues_, [](const auto& entry) { return entry.second.offers.empty(); });
  StartOnHost(unbuilt_);
  StartOnHost(unchecked_);
  if (IsBatchDue()) {
    gpu_is_checking_ = true;
    Offload(Work::kGpu, std::exchange(batch_, {}).arrivals);
  }

  if (credit_bytes_ < plan::kMaxPieceBytes) spent_(absl::OkStatus());
  if (queued_bytes_ < BacklogBytes(spec_.total_bytes)) hungry_(absl::OkStatus());
  const bool is_idle = queues_.empty() && reading_ + checking_ == 0 && !gpu_is_checking_;
  if (is_idle && state_ != State::kOpen) done_(std::exchange(report_, {}));
}

// Different queues mostly come from different GPUs of the source, each behind its own NIC. Serving
// the longest queue first keeps all those NICs busy to the end.
void ReadEngine::StartReads() {
  absl::InlinedVector<std::pair<const RailSet, Queue>*, 8> ready;
  for (auto& entry : queues_) ready.push_back(&entry);
  while (state_ != State::kStopped && !ready.empty()) {
    auto* const longest = std::ranges::max_element(
        ready, {}, [](const auto* entry) { return entry->second.size_bytes; });
    auto& [rails, queue] = **longest;
    if (queue.offers.empty() || !StartNext(rails, queue)) ready.erase(longest);
  }
}

std::optional<ReadEngine::Course> ReadEngine::ChooseCourse(RailSet rails,
                                                           const Offer& offer) const {
  const StagedPiece& piece = *offer.piece;
  // A delta always lands in the home, because on a GPU its base is first copied over the target.
  Course course = {.lands = spec_.lands || offer.delta_bytes ||
                            !extents_.IsOnGpu(piece.offset_bytes, piece.piece->size_bytes)};
  const uint64_t bytes = offer.wire_bytes();
  if (bytes == 0) return course;
  if (course.lands) {
    const auto window = windows_.find(spec_.windows.IndexOf(piece.offset_bytes));
    if (window == windows_.end()) return std::nullopt;
    course.needs_slot = (rails & window->second.rails) == 0;
    if (!course.needs_slot) rails &= window->second.rails;
  }
  const auto rail = striper_.Choose(rails, bytes, queued_bytes_ + unoffered_bytes_, share_bytes_);
  if (!rail) return std::nullopt;
  course.rail = *rail;
  return course;
}

// Starts the first offer in the queue. Returns false if that offer must wait.
bool ReadEngine::StartNext(RailSet rails, Queue& queue) {
  const uint64_t bytes = queue.offers.front().wire_bytes();
  if (bytes > credit_bytes_ || unbuilt_.size() >= kMostWorkers) return false;
  const std::optional<Course> course = ChooseCourse(rails, queue.offers.front());
  if (!course) return false;
  const auto [rail, lands, needs_slot] = *course;
  if (needs_slot && slots_.empty()) {
    AskForSlots();
    return false;
  }

  Arrival arrival = {.offer = std::move(queue.offers.front()), .rail = rail};
  queue.offers.pop_front();
  queue.size_bytes -= bytes;
  queued_bytes_ -= bytes;
  credit_bytes_ -= bytes;

  const Offer& offer = arrival.offer;
  arrival.target = offer.piece->In(extents_);
  arrival.via = (lands ? offer.piece->In(extents_.home) : arrival.target).Part(0, bytes);
  if (needs_slot) {
    arrival.slot = slots_.back().Part(0, bytes);
    slots_.pop_back();
  }
  if (lands && arrival.is_for_gpu() && !offer.delta_bytes && IsInSlot(offer)) {
    arrival.at_home = Arrival::AtHome::kToCheck;
  }
  if (offer.delta_bytes) arrival.base = offer.base.Hold(arrival.target.size_bytes);
  if (offer.delta_bytes && arrival.base.buffer == nullptr) {
    report_.base_lost = true;
    Halt();
    return false;
  }

  offer.piece->state = StagedPiece::State::kFilling;
  if (bytes == 0) {
    Count(arrival);
    Enqueue(std::move(arrival));
    return true;
  }
  RemoteSlice source = offer.region->by_rail[rail];
  source.start_bytes = offer.offset_bytes;
  Slice via = needs_slot ? arrival.slot : arrival.via;
  ++reading_;
  spec_.rails[rail].channel->Read(
      std::move(source), std::move(via),
      [self = shared_from_this(), flight = striper_.Start(rail, bytes, runtime_.Now()),
       arrival = std::move(arrival)](const absl::Status& result) mutable {
        self->OnRead(flight, std::move(arrival), result);
      });
  return true;
}

// The pool answers on whichever thread frees a slot, perhaps with this engine's lock held. So the
// answer goes through a worker.
void ReadEngine::AskForSlots() {
  if (std::exchange(awaits_slots_, true)) return;
  auto answer = [weak = weak_from_this(),
                 &runtime = runtime_](absl::StatusOr<std::vector<Slice>> slots) {
    runtime.Offload(Work::kCompute, [weak, slots = std::move(slots)]() mutable {
      if (const std::shared_ptr<ReadEngine> self = weak.lock()) self->OnSlots(std::move(slots));
    });
  };
  spec_.slots->Take(spec_.source, kSlotsAtOnce, nullptr,
                    Reply<std::vector<Slice>>(std::move(answer)));
}

void ReadEngine::OnSlots(absl::StatusOr<std::vector<Slice>> slots) {
  const MutexLock lock(mutex_);
  awaits_slots_ = false;
  if (slots.ok()) {
    slots_ = *std::move(slots);
  } else {
    report_.local_failure.Update(slots.status());
    Halt();
  }
  Step();
}

void ReadEngine::OnRead(const Striper::Flight& flight, Arrival arrival,
                        const absl::Status& result) {
  if (result.ok() && arrival.slot.segment != nullptr) {
    return runtime_.Offload(Work::kCompute, [self = shared_from_this(), flight,
                                             arrival = std::move(arrival)]() mutable {
      std::ranges::copy(std::exchange(arrival.slot, {}).bytes(), arrival.via.data());
      self->OnRead(flight, std::move(arrival), absl::OkStatus());
    });
  }
  const absl::Time now = runtime_.Now();
  // Check on this thread if the bytes are still in its CPU cache, or if they are so few that waking
  // a worker would take longer.
  const bool checks_here =
      result.ok() && !arrival.offer.delta_bytes && !arrival.awaits_gpu() &&
      (spec_.rails[flight.rail].fills_cache || arrival.target.size_bytes <= kTinyBytes);
  {
    const MutexLock lock(mutex_);
    --reading_;
    striper_.Finish(flight, result.ok(), now);
    if (!result.ok()) {
      arrival.offer.piece->state = StagedPiece::State::kMissing;
      if ((failed_rails_ & Only(flight.rail)) == 0) spec_.on_rail_failed({flight.rail, result});
      failed_rails_ |= Only(flight.rail);
      Halt();
      return Step();
    }
    Count(arrival);
    if (!checks_here) {
      Enqueue(std::move(arrival));
      return Step();
    }
    ++checking_;
    Step();
  }
  std::vector<Arrival> one;
  one.push_back(std::move(arrival));
  Offload(Work::kBrief, std::move(one));
}

// Progress is counted before the check, because a GPU's check waits for a whole batch, which takes
// long on a slow link.
void ReadEngine::Count(const Arrival& arrival) {
  const Offer& offer = arrival.offer;
  offer.piece->feed->arrived_bytes += offer.piece->piece->size_bytes;
  arrived_bytes_[arrival.rail] += offer.wire_bytes();
}

// ---- Checking

void ReadEngine::Enqueue(Arrival arrival) {
  Offer& offer = arrival.offer;
  if (!arrival.awaits_gpu()) {
    return (offer.delta_bytes ? unbuilt_ : unchecked_).push_back(std::move(arrival));
  }
  if (offer.delta_bytes) offer.region.reset();  // The source is never asked to check a delta.
  if (batch_.arrivals.empty()) batch_.since = runtime_.Now();
  batch_.size_bytes += arrival.target.size_bytes;
  batch_.holds_slots |= IsInSlot(offer);
  batch_.arrivals.push_back(std::move(arrival));
}

void ReadEngine::StartOnHost(std::deque<Arrival>& arrivals) {
  for (; !arrivals.empty() && checking_ < kMostWorkers; arrivals.pop_front()) {
    std::vector<Arrival> one;
    const memory::BufferRef& base = one.emplace_back(std::move(arrivals.front())).base.buffer;
    const Work kind = base == nullptr ? Work::kCompute : base->WorkToRead();
    ++checking_;
    Offload(kind, std::move(one));
  }
}

// Batches need no timer: while more pieces are to come, the engine is stepped at least as often as
// its source answers.
bool ReadEngine::IsBatchDue() const {
  if (batch_.arrivals.empty() || gpu_is_checking_) return false;
  const bool is_awaited = spec_.feed->is_awaited;
  const bool is_last = queues_.empty() && state_ != State::kOpen;
  if (reading_ == 0 && ((is_last && checking_ == 0) || is_awaited || batch_.holds_slots))
    return true;
  const absl::Duration age = runtime_.Now() - batch_.since;
  return batch_.size_bytes >= kGpuBatchBytes || (is_awaited && age >= kLongestCheckDelayOfRelay) ||
         (batch_.holds_slots && age >= kLongestCheckDelayWithSlots);
}

void ReadEngine::Offload(Work kind, std::vector<Arrival> arrivals) {
  runtime_.Offload(kind, [self = shared_from_this(), arrivals = std::move(arrivals)]() mutable {
    Complete(*self->gpus_, arrivals);
    // Through the runtime, so that a simulated clock has moved on by the time that the work took.
    Runtime& runtime = self->runtime_;
    runtime.Offload(Work::kBrief,
                    [self = std::move(self), arrivals = std::move(arrivals)]() mutable {
                      self->OnProcessed(std::move(arrivals));
                    });
  });
}

void ReadEngine::OnProcessed(std::vector<Arrival> arrivals) {
  const MutexLock lock(mutex_);
  if (arrivals.front().awaits_gpu()) {
    gpu_is_checking_ = false;
  } else {
    --checking_;
  }
  for (Arrival& arrival : arrivals) {
    if (arrival.at_home != Arrival::AtHome::kToCheck || !arrival.result.ok()) {
      Settle(std::move(arrival));
      continue;
    }
    arrival.at_home = Arrival::AtHome::kChecked;
    arrival.offer.region.reset();
    Enqueue(std::move(arrival));
  }
  Step();
}

void ReadEngine::Settle(Arrival arrival) {
  Offer& offer = arrival.offer;
  StagedPiece& piece = *offer.piece;
  if (arrival.result.ok()) {
    piece.checksum = offer.checksum;
    piece.delta_bytes = offer.delta_bytes;
    const bool is_at_home = !offer.delta_bytes && arrival.via.segment == extents_.home;
    if (arrival.is_for_gpu() && !is_at_home) {
      spec_.buffer->MarkOnlyOnGpu(piece.offset_bytes, piece.piece->size_bytes);
    }
    piece.state = StagedPiece::State::kArrived;
    *spec_.node_bytes += offer.wire_bytes();
    report_.arrived.push_back(&piece);
    return;
  }
  piece.state = StagedPiece::State::kMissing;
  if (offer.delta_bytes) {
    // Keep reading: the delta's base may be at fault, which says nothing about the other pieces.
    offer.region.reset();
  } else {
    Halt();
    if (!absl::IsDataLoss(arrival.result)) return report_.local_failure.Update(arrival.result);
  }
  const bool nic_wrote_to_gpu = arrival.via.segment != extents_.home;
  report_.rejects.push_back(
      {std::move(offer), arrival.rail, std::move(arrival.result), nic_wrote_to_gpu});
}

}  // namespace rdmad::engine
