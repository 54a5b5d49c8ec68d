#include "daemon/engine/read_engine.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "common/status.h"
#include "daemon/engine/tuning.h"
#include "daemon/gpu/movement.h"
#include "transports/finding.h"

namespace rdmad::engine {
namespace {

// The most jobs of each kind that one engine has with the workers. The rest wait in the engine, so
// that other work gets its turn (ALONE). A GPU has one job of checks at a time.
constexpr size_t kMostWorkers = 64;
constexpr size_t kMostGpuWorkers = 4;

std::vector<Striper::Rail> GuessesOf(const std::vector<ReadEngine::Rail>& rails) {
  std::vector<Striper::Rail> guesses;
  guesses.reserve(rails.size());
  for (const ReadEngine::Rail& rail : rails) guesses.push_back(rail.guess);
  return guesses;
}

// Places what needs that, and checks too unless a later job is to.
void Process(gpu::Gpus& gpus, std::span<Arrival> arrivals, bool checks) {
  try {
    for (Arrival& arrival : arrivals) {
      if (!arrival.is_placed()) Place(gpus, arrival);
    }
    if (checks) Check(arrivals);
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
      check_batch_bytes_(gpu::HashBatchBytes(*spec_.segment)),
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
    const RailSet rails = offer.region == nullptr ? 0 : offer.region->rails;
    queues_[rails].push_back(std::move(offer));
  }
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
  if (!spec_.rails.front().fills_cache) {  // TCP has its own way to share a link.
    const bool wants_none = state_ == State::kStopped || queued_bytes_ == 0;
    const uint64_t factor = spec_.feed->is_awaited ? kWeightOfAwaited : 1;
    share_bytes_ = share_.Claim(wants_none ? 0 : factor * spec_.feed->weight,
                                spec_.rails.size() * kSharedBytesOfRail);
  }
  for (auto& [rails, queue] : queues_) {
    while (state_ != State::kStopped && !queue.empty() && StartNext(rails, queue)) continue;
  }
  if (state_ == State::kStopped) {
    queues_.clear();
    queued_bytes_ = 0;
  }
  std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
  if (queues_.empty()) slot_.reset();
  StartPlacing();
  StartChecking();

  if (credit_bytes_ < plan::kMaxPieceBytes) spent_(absl::OkStatus());
  if (queued_bytes_ < BacklogBytes(spec_.total_bytes)) hungry_(absl::OkStatus());
  const bool is_idle = queues_.empty() && reading_ + placing_ + checking_ == 0;
  if (is_idle && state_ != State::kOpen) done_(std::exchange(report_, {}));
}

// Returns false if the first of the queue must wait.
bool ReadEngine::StartNext(RailSet rails, std::deque<Offer>& queue) {
  const uint64_t bytes = queue.front().wire_bytes();
  if (bytes > credit_bytes_ || unplaced_.size() >= kMostWorkers) return false;
  const std::optional<size_t> rail =
      bytes == 0 ? 0
                 : striper_.Choose(rails, bytes, queued_bytes_ + unoffered_bytes_, share_bytes_);
  if (!rail) return false;
  const bool lands = bytes > 0 && spec_.rails[*rail].lands;
  if (lands && !slot_) {
    AskForSlot();
    return false;
  }

  Arrival arrival = {.offer = std::move(queue.front()), .rail = *rail};
  queue.pop_front();
  queued_bytes_ -= bytes;
  credit_bytes_ -= bytes;
  const Offer& offer = arrival.offer;
  arrival.target = offer.piece->In(spec_.segment);
  arrival.via = (lands ? *std::exchange(slot_, {}) : arrival.target).Part(0, bytes);
  if (offer.delta_bytes) arrival.base = offer.base.Hold(arrival.target.size_bytes);
  if (offer.delta_bytes && arrival.base.segment == nullptr) {
    report_.base_lost = true;
    Halt();
    return false;
  }

  offer.piece->state = StagedPiece::State::kFilling;
  if (bytes == 0) {
    Enqueue(std::move(arrival));
    return true;
  }
  RemoteSlice source = offer.region->by_rail[*rail];
  source.start_bytes = offer.offset_bytes;
  Slice via = arrival.via;
  ++reading_;
  spec_.rails[*rail].channel->Read(
      std::move(source), std::move(via),
      [self = shared_from_this(), flight = striper_.Start(*rail, bytes, runtime_.Now()),
       arrival = std::move(arrival)](const absl::Status& result) mutable {
        self->OnRead(flight, std::move(arrival), result);
      });
  return true;
}

// The answer may come on a thread that has some engine locked, so a worker brings it.
void ReadEngine::AskForSlot() {
  if (std::exchange(awaits_slot_, true)) return;
  auto bring = [&runtime = runtime_, weak = weak_from_this()](auto slots) {
    runtime.Offload(Work::kCompute, [weak, slots = std::move(slots)]() mutable {
      if (const std::shared_ptr<ReadEngine> self = weak.lock()) self->OnSlot(std::move(slots));
    });
  };
  spec_.landing->Take(spec_.source, 1, nullptr,
                      Reply<std::vector<Slice>>(std::move(bring), weak_from_this()));
}

void ReadEngine::OnSlot(absl::StatusOr<std::vector<Slice>> slots) {
  const MutexLock lock(mutex_);
  awaits_slot_ = false;
  if (slots.ok()) {
    slot_ = std::move(slots->front());
  } else {
    report_.local_failure.Update(slots.status());
    Halt();
  }
  Step();
}

void ReadEngine::OnRead(const Striper::Flight& flight, Arrival arrival,
                        const absl::Status& result) {
  const absl::Time now = runtime_.Now();
  // A worker would have to fetch the bytes again, or would take longer to wake.
  const bool checks_here =
      result.ok() && arrival.is_placed() && check_batch_bytes_ == 0 &&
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
    if (!checks_here) {
      Enqueue(std::move(arrival));
      return Step();
    }
    ++checking_;
    Step();
  }
  std::vector<Arrival> one;
  one.push_back(std::move(arrival));
  Offload(Work::kBrief, std::move(one), /*checks=*/true);
}

// ---- Checking

void ReadEngine::Enqueue(Arrival arrival) {
  if (!arrival.is_placed()) return unplaced_.push_back(std::move(arrival));
  if (unchecked_.empty()) unchecked_since_ = runtime_.Now();
  unchecked_bytes_ += arrival.target.size_bytes;
  unchecked_.push_back(std::move(arrival));
}

void ReadEngine::StartPlacing() {
  const bool to_gpu = check_batch_bytes_ > 0;
  while (!unplaced_.empty() && placing_ + checking_ < (to_gpu ? kMostGpuWorkers : kMostWorkers)) {
    std::vector<Arrival> one;
    const Arrival& arrival = one.emplace_back(std::move(unplaced_.front()));
    unplaced_.pop_front();
    const Work kind = gpu::WorkOn(
        *spec_.segment, arrival.base.segment ? gpu::WorkOn(*arrival.base.segment) : Work::kCompute);
    ++(to_gpu ? placing_ : checking_);
    Offload(kind, std::move(one), /*checks=*/!to_gpu);
  }
}

void ReadEngine::StartChecking() {
  const bool in_batches = check_batch_bytes_ > 0;
  while (!unchecked_.empty() && checking_ < (in_batches ? 1 : kMostWorkers)) {
    if (unchecked_bytes_ < check_batch_bytes_ && reading_ + placing_ > 0 &&
        runtime_.Now() - unchecked_since_ <
            (spec_.feed->is_awaited ? kLongestCheckDelayOfRelay : kLongestCheckDelay)) {
      return;
    }
    std::vector<Arrival> batch;
    for (; !unchecked_.empty() && (in_batches || batch.empty()); unchecked_.pop_front()) {
      unchecked_bytes_ -= batch.emplace_back(std::move(unchecked_.front())).target.size_bytes;
    }
    ++checking_;
    Offload(gpu::WorkOn(*spec_.segment), std::move(batch), /*checks=*/true);
  }
}

void ReadEngine::Offload(Work kind, std::vector<Arrival> arrivals, bool checks) {
  runtime_.Offload(
      kind, [self = shared_from_this(), arrivals = std::move(arrivals), checks]() mutable {
        Process(*self->gpus_, arrivals, checks);
        // Through the runtime, so that a simulated clock has moved on by the time that the work
        // took.
        Runtime& runtime = self->runtime_;
        runtime.Offload(Work::kBrief,
                        [self = std::move(self), arrivals = std::move(arrivals), checks]() mutable {
                          self->OnProcessed(std::move(arrivals), checks);
                        });
      });
}

void ReadEngine::OnProcessed(std::vector<Arrival> arrivals, bool checked) {
  const MutexLock lock(mutex_);
  --(checked ? checking_ : placing_);
  for (Arrival& arrival : arrivals) {
    checked || !arrival.result.ok() ? Settle(std::move(arrival)) : Enqueue(std::move(arrival));
  }
  Step();
}

void ReadEngine::Settle(Arrival arrival) {
  Offer& offer = arrival.offer;
  StagedPiece& piece = *offer.piece;
  if (arrival.result.ok()) {
    piece.checksum = offer.checksum;
    piece.delta_bytes = offer.delta_bytes;
    piece.state = StagedPiece::State::kArrived;
    piece.feed->arrived_bytes += piece.piece->size_bytes;
    *spec_.node_bytes += offer.wire_bytes();
    arrived_bytes_[arrival.rail] += offer.wire_bytes();
    report_.arrived.push_back(&piece);
    return;
  }
  piece.state = StagedPiece::State::kMissing;
  if (offer.delta_bytes) {
    // Its base may be at fault, which says nothing of the other pieces.
    offer.region.reset();
  } else {
    Halt();
    if (!absl::IsDataLoss(arrival.result)) return report_.local_failure.Update(arrival.result);
  }
  report_.rejects.push_back({std::move(offer), arrival.rail, std::move(arrival.result)});
}

}  // namespace rdmad::engine
