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

// A job for the CPU is small enough for its first pieces to be read while later ones are prepared.
// A GPU's is large, since each waits for its turn.
constexpr size_t kSlotsOfJob = 4;
constexpr size_t kSlotsOfGpuDeltas = 8;
constexpr uint64_t kBytesOfJob = 32 * kMiB;
constexpr uint64_t kBytesOfGpuJob = 512 * kMiB;
constexpr size_t kMostJobs = 8;

// Pieces reach a relay roughly in order, so it looks no further than this past the last that has.
constexpr size_t kLookAhead = 128;

// Moves one job's worth of the first origin's orders into `job`. Returns the slots that they need.
size_t TakeOrders(std::deque<Order>& orders, size_t most_slots, Preparation& job) {
  const uint32_t origin = orders.front().origin;
  const uint64_t most_bytes = job.kind == Kind::kOnHost ? kBytesOfJob : kBytesOfGpuJob;
  uint64_t job_bytes = 0;
  uint64_t placed_bytes = 0;  // With what is lost at the end of each slot.
  uint64_t loose_bytes = 0;   // For the CPU's deltas, which go on to a later job if they must.
  for (; !orders.empty() && orders.front().origin == origin && job_bytes < most_bytes;
       orders.pop_front()) {
    Order& order = orders.front();
    uint64_t placed_end = placed_bytes;
    uint64_t loose_end = loose_bytes;
    if (job.kind == Kind::kOnHost && order.offset_bytes) {
      loose_end += job.RoomFor(order);
    } else if (job.kind == Kind::kDeltasOnGpu || !order.offset_bytes) {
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
      access_(origins_.size()),
      news_{.declined = std::move(orders.declined)} {
  for (Order& order : orders.orders) {
    origin_of_[order.index] = order.origin;
    if (order.copy != nullptr) {
      (order.checksum ? unrouted_ : awaited_).push_back(std::move(order));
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
  if (describing_ + unrouted_.size() + CountUnprepared() > engine::kPiecesDescribedAtOnce / 2) {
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
  auto kept = awaited_.begin();
  auto next = kept;
  for (size_t run = 0; next != awaited_.end() && run < kLookAhead; ++next) {
    Order& order = *next;
    const bool is_coming = IsOnItsWay(*order.copy, spec_.ticket);  // Before it can arrive.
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
  awaited_.erase(kept, next);
  Advance();
  if (awaited_.empty()) return wire::Offers::NONE;
  engine::Feed& feed = *awaited_.front().copy->feed;
  feed.is_awaited = true;
  return feed.held_up_until > absl::ToUnixNanos(Now()) ? wire::Offers::FOR_RELAY
                                                       : wire::Offers::FOR_ARRIVAL;
}

bool Supply::IsWithdrawn() const {
  for (size_t i = 0; i < origins_.size(); ++i) {
    const bool is_open = access_[i].home || access_[i].extent;
    if (is_open && origins_[i].copy && origins_[i].copy->withdrawn()) return true;
  }
  return false;
}

// ---- Finding each order's way

void Supply::Advance() {
  while (!unrouted_.empty() && Route(unrouted_.front())) unrouted_.pop_front();
  if (!unrouted_.empty() && !opening_) OpenOrigins();
  if (!unprepared_.empty() && !opening_ && !awaits_slots_ && jobs_ < kMostJobs) StartJob();
}

// Returns false if its origin must be opened first.
bool Supply::Route(Order& order) {
  const Origin& origin = origins_[order.origin];
  if (origin.copy != nullptr && origin.copy->withdrawn()) {
    news_.declined.push_back(order.index);
    return true;
  }
  if (order.is_unchanged()) {
    news_.ready.push_back(Ready::Unchanged(order));
    return true;
  }
  Way way = FindWay(order);
  if (RegionRef* region = std::get_if<RegionRef>(&way)) {
    news_.ready.push_back(Ready::InPlace(order, std::move(*region)));
  } else if (const Kind* kind = std::get_if<Kind>(&way)) {
    unprepared_[*kind].push_back(std::move(order));
  }
  return !std::holds_alternative<Place>(way);
}

// A piece is served from its GPU if it can be, and otherwise from its home.
Supply::Way Supply::FindWay(const Order& order) {
  const Origin& origin = origins_[order.origin];
  Access& access = access_[order.origin];
  if (!access.gpu_bytes) {
    const memory::BufferRef buffer = origin.buffer();
    access.gpu_bytes = buffer == nullptr ? 0 : buffer->gpu_bytes();
  }
  const bool is_packed = !order.offset_bytes;
  const bool tries_delta = most_delta_percent_ > 0 && HasBase(origin, order);
  const bool is_ready = !is_packed && order.checksum && !tries_delta;
  const bool may_be_on_gpu = is_packed
                                 ? *access.gpu_bytes > 0
                                 : *order.offset_bytes + order.size_bytes <= *access.gpu_bytes;

  if (may_be_on_gpu && !order.is_for_cpu && tries_delta && !is_packed) return Kind::kDeltasOnGpu;
  if (may_be_on_gpu && !order.is_for_cpu && !tries_delta) {
    if (!access.extent) return Place::kExtent;
    if (*access.extent != nullptr) {
      if (is_ready) return *access.extent;
      if (is_packed && !access.pack_space) return Place::kPackSpace;
      if (!is_packed || *access.pack_space != nullptr) return Kind::kOnGpu;
    }
  }

  if (is_packed) return Kind::kOnHost;
  if (!access.home) return Place::kHome;
  const auto is_at_home = [&] {
    const memory::BufferRef buffer = origin.buffer();
    return buffer != nullptr && buffer->IsAtHome(*order.offset_bytes, order.size_bytes);
  };
  if (is_ready && (*order.offset_bytes >= *access.gpu_bytes || is_at_home())) return *access.home;
  return Kind::kOnHost;
}

void Supply::OpenOrigins() {
  const auto pins = [](const std::shared_ptr<Port>& port) { return port->info().pins_memory(); };
  Work kind = std::ranges::any_of(spec_.ports, pins) ? Work::kBlocking : Work::kBrief;
  Unopened places;
  for (const Order& order : unrouted_) {
    const Way way = FindWay(order);
    const Place* place = std::get_if<Place>(&way);
    if (place == nullptr || places.contains({order.origin, *place})) continue;
    const memory::BufferRef buffer = origins_[order.origin].buffer();
    if (buffer == nullptr) continue;  // The copy is withdrawn, and Route will decline it.
    places[{order.origin, *place}] = buffer->Hold();
    if (*place != Place::kHome || buffer->home()->prefers_huge_pages()) kind = Work::kGpu;
  }
  opening_ = true;
  Offload(
      kind,
      [gpus = spec_.gpus, ports = spec_.ports, places = std::move(places)] {
        return Open(*gpus, ports, places);
      },
      IfOk<Opened>(std::bind_front(&Supply::OnOpened, this)));
}

Supply::Opened Supply::Open(gpu::Gpus& gpus, const Ports& ports, const Unopened& places) {
  Opened opened;
  const auto find_rails = [&](const SegmentRef& segment) -> engine::RailSet {
    if (segment == nullptr) return 0;  // The extent has been dropped.
    RailReach reach = FindReach(gpus, ports, segment);
    NoteReason(opened.host_staging, reach.host_staging);
    return reach.rails;
  };
  const auto expose = [&](const SegmentRef& segment) -> RegionRef {
    const engine::RailSet rails = find_rails(segment);
    if (rails == 0) return nullptr;
    return Expose(ports, rails, {segment, 0, segment->size_bytes()}, /*is_slot=*/false,
                  opened.obstacle);
  };
  for (const auto& [key, extents] : places) {
    Access& access = opened.by_origin[key.first];
    if (key.second == Place::kHome) {
      // Before a NIC takes the pages one by one. If this fails, so will whatever needs them.
      if (extents.home->prefers_huge_pages()) extents.home->Populate().IgnoreError();
      access.home = expose(extents.home);
    } else if (key.second == Place::kExtent) {
      access.extent = expose(extents.on_gpu);
    } else {
      // The open extent keeps this one from being dropped.
      const absl::StatusOr<SegmentRef> space = gpus.PackSpace(*extents.on_gpu->gpu());
      if (!space.ok()) NoteReason(opened.host_staging, ExplainGpuRefusal(space.status()));
      access.pack_rails = find_rails(space.value_or(nullptr));
      access.pack_space = access.pack_rails == 0 ? nullptr : *space;
    }
  }
  return opened;
}

void Supply::OnOpened(Opened opened) {
  opening_ = false;
  for (auto& [origin, found] : opened.by_origin) {
    Access& access = access_[origin];
    if (found.home) access.home = std::move(found.home);
    if (found.extent) access.extent = std::move(found.extent);
    if (!found.pack_space) continue;
    access.pack_space = std::move(found.pack_space);
    access.pack_rails = found.pack_rails;
  }
  NoteReason(news_.host_staging, opened.host_staging);
  if (opened.obstacle) {
    news_.obstacle = std::move(opened.obstacle);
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
  const Access& access = access_[origin];
  Preparation job = {
      .kind = kind,
      .origin = origins_[origin],
      .buffer = origins_[origin].buffer(),
      .in_place = (kind == Kind::kOnGpu ? access.extent : access.home).value_or(nullptr),
      .most_delta_percent = most_delta_percent_,
      .ports = spec_.ports,
      .started = Now()};
  if (job.buffer == nullptr) {  // The copy is withdrawn, and Route will decline them.
    std::ranges::move(unprepared_.extract(queue).mapped(), std::back_inserter(unrouted_));
    return Advance();
  }

  SlotPool* pool = spec_.slots->on_host.get();
  size_t most_slots = kind == Kind::kDeltasOnGpu ? kSlotsOfGpuDeltas : kSlotsOfJob;
  SegmentRef space = kind == Kind::kOnGpu ? access.pack_space.value_or(nullptr) : nullptr;
  if (space != nullptr) {
    std::shared_ptr<SlotPool>& of_gpu = spec_.slots->by_gpu[space->gpu_uuid()];
    if (of_gpu == nullptr)
      of_gpu = std::make_shared<SlotPool>(space->size_bytes() / SlotPool::kSlotBytes);
    pool = of_gpu.get();
    most_slots = pool->most_slots_of_peer();
    job.slot_rails = access.pack_rails;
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
  // A port that pins may have yet to register the slots.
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
  unprepared_.clear();
}

}  // namespace rdmad::serve
