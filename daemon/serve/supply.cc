#include "daemon/serve/supply.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "daemon/engine/tuning.h"
#include "daemon/serve/gpu_preparation.h"

namespace rdmad::serve {
namespace {

using engine::SlotPool;

using Kind = Preparation::Kind;

// A CPU job is small, so that its pieces can be read while later ones are prepared. A GPU job is
// large, since each job must wait for its turn on the GPU.
constexpr size_t kSlotsOfJob = 4;
constexpr size_t kSlotsOfGpuDeltas = 8;
constexpr uint64_t kBytesOfJob = 32 * kMiB;
constexpr uint64_t kBytesOfGpuJob = 512 * kMiB;
constexpr size_t kMostJobs = 8;

// Each rank's pieces reach a relay roughly in order, so a poll stops after this many missing pieces
// in a row.
constexpr size_t kLookAhead = 128;

// Moves one job's worth of the first origin's orders into `job`. Returns the slots that they need.
size_t TakeOrders(std::deque<Order>& orders, size_t most_slots, Preparation& job) {
  const uint32_t origin = orders.front().origin;
  const uint64_t most_bytes = job.kind == Kind::kOnHost ? kBytesOfJob : kBytesOfGpuJob;
  uint64_t job_bytes = 0;
  uint64_t placed_bytes = 0;  // Includes the waste at the end of each slot.
  uint64_t loose_bytes = 0;   // For CPU deltas, which move to a later job if they do not fit.
  for (; !orders.empty() && orders.front().origin == origin && job_bytes < most_bytes;
       orders.pop_front()) {
    Order& order = orders.front();
    uint64_t placed_end = placed_bytes;
    uint64_t loose_end = loose_bytes;
    if (job.kind == Kind::kOnHost && !order.needs_slot()) {
      loose_end += job.RoomFor(order);
    } else if (job.kind == Kind::kDeltasOnGpu || order.needs_slot()) {
      const uint64_t size = RoundUp(std::max<uint64_t>(job.RoomFor(order), 1), kSlotAlignmentBytes);
      const uint64_t next_slot = RoundUp(placed_bytes, SlotPool::kSlotBytes);
      placed_end = (placed_bytes + size <= next_slot ? placed_bytes : next_slot) + size;
    }
    if (placed_end + loose_end > most_slots * SlotPool::kSlotBytes) break;
    placed_bytes = placed_end;
    loose_bytes = loose_end;
    job_bytes += order.size_bytes;
    job.orders.push_back(std::move(order));
  }
  return CeilDiv(placed_bytes + loose_bytes, SlotPool::kSlotBytes);
}

}  // namespace

Supply::Supply(std::shared_ptr<Mailbox> owner, Spec spec, Orders orders)
    : Activity(std::move(owner)),
      spec_(std::move(spec)),
      origins_(std::move(orders.origins)),
      most_delta_percent_(orders.most_delta_percent),
      origin_of_(orders.orders.size() + orders.declined.size()),
      gpu_bytes_(origins_.size()),
      news_{.declined = std::move(orders.declined)} {
  entrances_.emplace(mailbox(), spec_.ports, spec_.gpus, spec_.slots->on_host,
                     std::bind_front(&Supply::OnOpened, this));
  for (Order& order : orders.orders) {
    origin_of_[order.index] = order.origin;
    if (order.copy != nullptr) {
      (order.checksum ? unrouted_ : awaited_[order.copy->piece->rank]).push_back(std::move(order));
    } else if (order.piece != nullptr) {
      unrouted_.push_back(std::move(order));
    } else {
      undescribed_.emplace_hint(undescribed_.end(), order.index, std::move(order));
    }
  }
  Advance();
}

// ---- Descriptions

std::vector<uint32_t> Supply::ListUndescribed() const {
  if (describing_ + shut_out_.size() + CountUnprepared() > engine::kPiecesDescribedAtOnce / 2) {
    return {};
  }
  auto first = std::views::keys(undescribed_) | std::views::take(engine::kPiecesDescribedAtOnce);
  std::vector<uint32_t> pieces;
  std::ranges::copy(first, std::back_inserter(pieces));
  return pieces;
}

size_t Supply::CountUnprepared() const {
  size_t count = 0;
  for (const auto& [kind, orders] : unprepared_) count += orders.size();
  return count;
}

void Supply::Describe(const wire::Read& request) {
  if (request.descriptions().empty() || halted_) return;
  if (std::cmp_greater(request.descriptions_size(), engine::kPiecesDescribedAtOnce)) {
    return OnError(InvalidArgument("the reader describes more pieces than it was asked to"));
  }
  std::vector<Order> orders;
  std::vector<wire::Piece> descriptions;
  for (const wire::Read::Description& description : request.descriptions()) {
    auto order = undescribed_.extract(description.index());
    if (!order) return OnError(InvalidArgument("the reader describes a piece that is known"));
    orders.push_back(std::move(order.mapped()));
    descriptions.push_back(description.piece());
  }
  const size_t count = orders.size();
  describing_ += count;
  Offload(
      Work::kCompute,
      [origins = origins_, descriptions = std::move(descriptions),
       orders = std::move(orders)]() mutable -> absl::StatusOr<std::vector<Order>> {
        RDMAD_RETURN_IF_ERROR(serve::Describe(origins, descriptions, orders));
        return std::move(orders);
      },
      IfOk<std::vector<Order>>([this, count](std::vector<Order> described) {
        describing_ -= count;
        std::ranges::move(described, std::back_inserter(unrouted_));
        Advance();
        spec_.on_news();
      }));
}

// ---- A relay's pieces

wire::Offers::Wait Supply::Poll() {
  for (std::deque<Order>& awaited : std::views::values(awaited_)) PollRank(awaited);
  std::erase_if(awaited_, [](const auto& entry) { return entry.second.empty(); });
  Advance();
  if (awaited_.empty()) return wire::Offers::NONE;

  engine::Feed& feed = *awaited_.begin()->second.front().copy->feed;
  feed.is_awaited = true;
  return feed.held_up_until > absl::ToUnixNanos(Now()) ? wire::Offers::FOR_RELAY
                                                       : wire::Offers::FOR_ARRIVAL;
}

void Supply::PollRank(std::deque<Order>& awaited) {
  auto kept = awaited.begin();
  auto next = kept;
  for (size_t run = 0; next != awaited.end() && run < kLookAhead; ++next) {
    Order& order = *next;
    // Read first, to avoid a race with arrival.
    const bool is_coming = IsOnItsWay(*order.copy, spec_.ticket);
    const bool has_arrived = order.copy->arrived();
    if (has_arrived && order.copy->checksum) {
      order.checksum = order.copy->checksum;
      unrouted_.push_back(std::move(order));
      run = 0;
    } else if (is_coming && !has_arrived && !origins_[order.origin].copy->withdrawn()) {
      if (kept != next) *kept = std::move(order);
      ++kept;
      ++run;
    } else {
      news_.declined.push_back(order.index);
    }
  }
  awaited.erase(kept, next);
}

bool Supply::IsWithdrawn() const {
  for (uint32_t i = 0; i < origins_.size(); ++i) {
    if (origins_[i].copy && origins_[i].copy->withdrawn() && entrances_->HasAnyOf(i)) return true;
  }
  return false;
}

// ---- Finding each order's way

void Supply::Advance() {
  for (; !unrouted_.empty(); unrouted_.pop_front()) Route(std::move(unrouted_.front()));
  if (!unprepared_.empty() && !awaits_slots_ && jobs_ < kMostJobs) StartJob();
}

void Supply::Route(Order order) {
  const Origin& origin = origins_[order.origin];
  if (origin.copy != nullptr && origin.copy->withdrawn())
    return news_.declined.push_back(order.index);
  if (order.is_unchanged()) return news_.ready.push_back(Ready::Unchanged(order));

  const Way way = FindWay(order);
  if (const Kind* kind = std::get_if<Kind>(&way))
    return unprepared_[*kind].push_back(std::move(order));
  const Place* place = std::get_if<Place>(&way);
  if (place == nullptr) return news_.ready.push_back(Ready::InPlace(order));

  const memory::BufferRef buffer = origin.buffer();
  if (buffer == nullptr)
    return news_.declined.push_back(order.index);  // It has just been withdrawn.
  entrances_->Open(*place, *buffer);
  entrances_->Find(*place) != nullptr ? Route(std::move(order))
                                      : shut_out_.push_back(std::move(order));
}

// A piece is served from its GPU if it can be, and otherwise from its home.
Supply::Way Supply::FindWay(Order& order) {
  const Origin& origin = origins_[order.origin];
  std::optional<uint64_t>& gpu_bytes = gpu_bytes_[order.origin];
  if (!gpu_bytes) {
    const memory::BufferRef buffer = origin.buffer();
    gpu_bytes = buffer == nullptr ? 0 : buffer->gpu_bytes();
  }
  const bool is_packed = !order.offset_bytes;
  const bool tries_delta = most_delta_percent_ > 0 && HasBase(origin, order);
  const bool is_ready = !is_packed && order.checksum && !tries_delta;
  const bool may_be_on_gpu =
      is_packed ? *gpu_bytes > 0 : *order.offset_bytes + order.size_bytes <= *gpu_bytes;

  order.in_place = nullptr;
  if (may_be_on_gpu && !order.is_for_cpu && tries_delta && !is_packed) return Kind::kDeltasOnGpu;
  if (may_be_on_gpu && !order.is_for_cpu && !tries_delta) {
    if (const std::optional<Way> way = FindWayFromGpu(order, is_ready)) return *way;
  }
  if (is_packed) return Kind::kOnHost;

  const Place place = entrances_->HomeOf(order.origin, *order.offset_bytes);
  const Entrances::Entrance* home = entrances_->Find(place);
  if (home == nullptr) return place;
  order.in_place = home->region;
  const auto is_at_home = [&] {
    const memory::BufferRef buffer = origin.buffer();
    return buffer != nullptr && buffer->IsAtHome(*order.offset_bytes, order.size_bytes);
  };
  if (is_ready && !order.needs_slot() && (*order.offset_bytes >= *gpu_bytes || is_at_home()))
    return AsItIs();
  return Kind::kOnHost;
}

std::optional<Supply::Way> Supply::FindWayFromGpu(Order& order, bool is_ready) const {
  const Place extent_place = {order.origin, Place::Kind::kExtent};
  const Entrances::Entrance* extent = entrances_->Find(extent_place);
  if (extent == nullptr) return extent_place;
  if (extent->rails == 0 && !extent->is_far) return std::nullopt;
  if (extent->rails != 0 && order.offset_bytes) {
    order.in_place = extent->region;
    return is_ready ? Way(AsItIs()) : Kind::kOnGpu;
  }
  const Place space_place = {order.origin, Place::Kind::kPackSpace};
  const Entrances::Entrance* space = entrances_->Find(space_place);
  if (space == nullptr) return space_place;
  if (space->rails == 0) return std::nullopt;
  return Kind::kOnGpu;
}

void Supply::OnOpened(Entrances::News news) {
  if (halted_) return;
  if (!news.error.ok()) return OnError(news.error);
  NoteReason(news_.host_staging, news.host_staging);
  std::ranges::move(std::exchange(shut_out_, {}), std::back_inserter(unrouted_));
  if (news.obstacle) {
    news_.obstacle = std::move(news.obstacle);
    Halt();
  }
  Advance();
  spec_.on_news();
}

// ---- Preparing

void Supply::StartJob() {
  // A GPU's jobs go first, since they leave some orders to the CPU.
  const auto queue = std::prev(unprepared_.end());
  auto& [kind, orders] = *queue;
  const uint32_t origin = orders.front().origin;
  Preparation job = {.kind = kind,
                     .origin = origins_[origin],
                     .buffer = origins_[origin].buffer(),
                     .most_delta_percent = most_delta_percent_,
                     .ports = spec_.ports,
                     .started = Now()};
  if (job.buffer == nullptr) {  // The copy is withdrawn, and Route will decline them.
    std::ranges::move(unprepared_.extract(queue).mapped(), std::back_inserter(unrouted_));
    return Advance();
  }

  SlotPool* pool = spec_.slots->on_host.get();
  size_t most_slots = kind == Kind::kDeltasOnGpu ? kSlotsOfGpuDeltas : kSlotsOfJob;
  const Entrances::Entrance* pack_space = entrances_->Find({origin, Place::Kind::kPackSpace});
  SegmentRef space =
      kind == Kind::kOnGpu && pack_space != nullptr ? pack_space->pack_space : nullptr;
  if (space != nullptr) {
    std::shared_ptr<SlotPool>& of_gpu = spec_.slots->by_gpu[space->gpu_uuid()];
    if (of_gpu == nullptr)
      of_gpu = std::make_shared<SlotPool>(space->size_bytes() / SlotPool::kSlotBytes);
    pool = of_gpu.get();
    most_slots = pool->most_slots_of_peer();
    // All pieces of a GPU with no port nearby come this way. Use half the slots, so that one job is
    // filled while another is read.
    if (space->gpu_uuid() != job.buffer->gpu()) most_slots = CeilDiv(most_slots, 2);
    job.slot_rails = pack_space->rails;
  } else {
    job.slot_rails = FindHomeRails(*spec_.gpus, spec_.ports, job.buffer->Hold());
  }

  const size_t slots = TakeOrders(orders, most_slots, job);
  if (orders.empty()) unprepared_.erase(queue);
  awaits_slots_ = true;
  pool->Take(
      spec_.reader, slots, std::move(space),
      IfOk<std::vector<Slice>>([this, job = std::move(job)](std::vector<Slice> taken) mutable {
        awaits_slots_ = false;
        job.slots = std::move(taken);
        RunJob(std::move(job));
        Advance();
      }));
}

void Supply::RunJob(Preparation job) {
  // Never inline with a port that pins memory, since it may block to register the slots.
  const auto pins = [](const std::shared_ptr<Port>& port) { return port->info().pins_memory(); };
  const bool is_brief = job.buffer->home()->size_bytes() <= engine::kTinyBytes &&
                        job.orders.size() == 1 && std::ranges::none_of(spec_.ports, pins);
  Work work = job.buffer->WorkToRead(is_brief ? Work::kBrief : Work::kCompute);
  if (const parts::PartRef base = job.origin.base_part.lock())
    work = base->buffer->WorkToRead(work);
  for (const Order& order : job.orders) {
    const memory::BufferRef base = order.base_copy ? order.base_copy->Hold(0).buffer : nullptr;
    if (base != nullptr) work = base->WorkToRead(work);
  }
  ++jobs_;
  const bool is_on_host = job.kind == Kind::kOnHost;
  Offload(
      is_on_host ? work : Work::kGpu,
      [gpus = spec_.gpus, job = std::move(job), is_on_host]() mutable {
        return is_on_host ? PrepareOnHost(std::move(job)) : PrepareOnGpu(*gpus, std::move(job));
      },
      IfOk<Prepared>(std::bind_front(&Supply::OnPrepared, this)));
}

void Supply::OnPrepared(Prepared prepared) {
  --jobs_;
  std::ranges::move(prepared.ready, std::back_inserter(news_.ready));
  std::ranges::move(std::views::reverse(prepared.left), std::front_inserter(unrouted_));
  if (!prepared.damage.ok() || prepared.obstacle) {
    news_.damage = std::move(prepared.damage);
    news_.obstacle = std::move(prepared.obstacle);
    Halt();
  }
  Advance();
  spec_.on_news();
}

void Supply::OnError(const absl::Status& error) {
  news_.error = error;
  Halt();
  spec_.on_news();
}

void Supply::Halt() {
  halted_ = true;
  ForgetCallbacks();
  undescribed_.clear();
  awaited_.clear();
  unrouted_.clear();
  shut_out_.clear();
  unprepared_.clear();
}

}  // namespace rdmad::serve
