#include "daemon/serve/supply.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "daemon/engine/tuning.h"

namespace rdmad::serve {
namespace {

using engine::SlotPool;

// A job is small enough for its first pieces to be read while later ones are prepared. A GPU's may
// hash much more, since each launch waits for its turn.
constexpr size_t kSlotsOfJob = 4;
constexpr uint64_t kBytesOfJob = 32 * kMiB;
constexpr uint64_t kBytesOfGpuJob = 256 * kMiB;
constexpr size_t kMostJobs = 8;

// For sharing out slots. Orders whose deltas prove larger than this go on to a later job.
constexpr uint64_t kBytesPerDeltaByte = 10;

// Pieces reach a relay roughly in order, so it looks no further than this past the last that has.
constexpr size_t kLookAhead = 128;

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
  if (describing_ + unrouted_.size() + unprepared_.size() > engine::kPiecesDescribedAtOnce / 2) {
    return {};
  }
  auto first = std::views::keys(undescribed_) | std::views::take(engine::kPiecesDescribedAtOnce);
  std::vector<uint32_t> pieces;
  std::ranges::copy(first, std::back_inserter(pieces));
  return pieces;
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
    if (access_[i].in_place && origins_[i].copy && origins_[i].copy->withdrawn()) return true;
  }
  return false;
}

// ---- Finding each order's way

void Supply::Advance() {
  while (!unrouted_.empty() && Route(unrouted_.front())) unrouted_.pop_front();
  if (!unrouted_.empty() && !opening_) OpenOrigins();
  if (!unprepared_.empty() && !awaits_slots_ && jobs_ < kMostJobs) StartJob();
}

// Returns false if its origin must be opened first.
bool Supply::Route(Order& order) {
  const Origin& origin = origins_[order.origin];
  const Access& access = access_[order.origin];
  if (origin.copy != nullptr && origin.copy->withdrawn()) {
    news_.declined.push_back(order.index);
  } else if (order.is_unchanged()) {
    news_.ready.push_back(Ready::Unchanged(order));
  } else if (order.offset_bytes ? !access.in_place : !access.pack_space) {
    return false;
  } else if (order.offset_bytes && order.checksum && *access.in_place != nullptr &&
             (most_delta_percent_ == 0 || !HasBase(origin, order))) {
    news_.ready.push_back(Ready::InPlace(order, *access.in_place));
  } else {
    unprepared_.push_back(std::move(order));
  }
  return true;
}

void Supply::OpenOrigins() {
  std::map<uint32_t, SegmentRef> in_place;
  std::map<uint32_t, SegmentRef> packed;
  for (const Order& order : unrouted_) {
    const Access& access = access_[order.origin];
    if (order.offset_bytes ? access.in_place.has_value() : access.pack_space.has_value()) continue;
    (order.offset_bytes ? in_place : packed).try_emplace(order.origin);
  }
  const auto pins = [](const std::shared_ptr<Port>& port) { return port->info().pins_memory; };
  Work kind = std::ranges::any_of(spec_.ports, pins) ? Work::kBlocking : Work::kBrief;
  for (auto* segments : {&in_place, &packed}) {
    for (auto& [origin, segment] : *segments) {
      segment = origins_[origin].segment();
      if (segment != nullptr && segment->gpu() != nullptr) kind = Work::kGpu;
    }
    std::erase_if(*segments, [](const auto& entry) { return entry.second == nullptr; });
  }
  opening_ = true;
  Offload(
      kind,
      [gpus = spec_.gpus, ports = spec_.ports, in_place = std::move(in_place),
       packed = std::move(packed)] { return Open(*gpus, ports, in_place, packed); },
      IfOk<Opened>(std::bind_front(&Supply::OnOpened, this)));
}

Supply::Opened Supply::Open(gpu::Gpus& gpus, const Ports& ports,
                            const std::map<uint32_t, SegmentRef>& in_place,
                            const std::map<uint32_t, SegmentRef>& packed) {
  Opened opened;
  const auto find_rails = [&](const SegmentRef& segment) {
    RailReach reach = FindReach(gpus, ports, segment);
    if (reach.host_staging) opened.host_staging = std::move(reach.host_staging);
    return reach.rails;
  };
  for (const auto& [origin, segment] : in_place) {
    const engine::RailSet rails = find_rails(segment);
    opened.by_origin[origin].in_place =
        rails == 0 ? nullptr
                   : Expose(ports, rails, {segment, 0, segment->size_bytes()}, /*is_slot=*/false,
                            opened.obstacle);
  }
  for (const auto& [origin, segment] : packed) {
    Access& access = opened.by_origin[origin];
    access.pack_space = nullptr;
    if (segment->gpu() == nullptr || find_rails(segment) == 0) continue;
    const absl::StatusOr<SegmentRef> space = gpus.PackSpace(*segment->gpu(), SlotPool::kSizeBytes);
    if (!space.ok()) {
      opened.host_staging = ExplainGpuRefusal(space.status());
    } else if (const engine::RailSet rails = find_rails(*space); rails != 0) {
      access.pack_space = *space;
      access.pack_rails = rails;
    }
  }
  return opened;
}

void Supply::OnOpened(Opened opened) {
  opening_ = false;
  for (auto& [origin, found] : opened.by_origin) {
    Access& access = access_[origin];
    if (found.in_place) access.in_place = std::move(found.in_place);
    if (!found.pack_space) continue;
    access.pack_space = std::move(found.pack_space);
    access.pack_rails = found.pack_rails;
  }
  if (opened.host_staging) news_.host_staging = std::move(opened.host_staging);
  if (opened.obstacle) {
    news_.obstacle = std::move(opened.obstacle);
    Halt();
  }
  Advance();
  spec_.on_news();
}

// ---- Preparing

// For an order on a GPU: if no port can read it there, or if the CPU is to make a delta of it.
bool Supply::CopiesToHost(const Order& order) const {
  const Access& access = access_[order.origin];
  const Origin& origin = origins_[order.origin];
  const bool is_reached =
      order.offset_bytes ? access.in_place != nullptr : access.pack_space != nullptr;
  return !is_reached || (most_delta_percent_ > 0 && HasBase(origin, order));
}

void Supply::StartJob() {
  const uint32_t origin = unprepared_.front().origin;
  const Access& access = access_[origin];
  const bool to_host = CopiesToHost(unprepared_.front());
  Preparation job = {.origin = origins_[origin],
                     .segment = origins_[origin].segment(),
                     .in_place = access.in_place.value_or(nullptr),
                     .most_delta_percent = most_delta_percent_,
                     .ports = spec_.ports,
                     .started = Now()};
  if (job.segment == nullptr) {  // The copy is withdrawn, and Route will decline them.
    std::ranges::move(std::exchange(unprepared_, {}), std::back_inserter(unrouted_));
    return Advance();
  }
  const bool on_gpu = job.segment->gpu() != nullptr;
  SegmentRef space;
  if (on_gpu && to_host) {
    job.in_place = nullptr;
  } else if (on_gpu) {
    job.most_delta_percent = 0;
    job.slot_rails = access.pack_rails;
    space = access.pack_space.value_or(nullptr);
  }

  uint64_t job_bytes = 0;
  uint64_t copied_bytes = 0;  // With what is lost at the end of each slot.
  uint64_t delta_bytes = 0;
  for (; !unprepared_.empty() && job_bytes < (on_gpu ? kBytesOfGpuJob : kBytesOfJob);
       unprepared_.pop_front()) {
    Order& order = unprepared_.front();
    if (order.origin != origin || (on_gpu && CopiesToHost(order) != to_host)) break;
    uint64_t copied_end = copied_bytes;
    uint64_t delta_end = delta_bytes;
    if (job.IsCopied(order)) {
      const uint64_t size = RoundUp(order.size_bytes, kSlotAlignmentBytes);
      const uint64_t next_slot = RoundUp(copied_bytes, SlotPool::kSlotBytes);
      copied_end = (copied_bytes + size <= next_slot ? copied_bytes : next_slot) + size;
    } else if (job.TriesDelta(order)) {
      delta_end += CeilDiv(order.size_bytes, kBytesPerDeltaByte);
    }
    if (copied_end + delta_end > kSlotsOfJob * SlotPool::kSlotBytes) break;
    copied_bytes = copied_end;
    delta_bytes = delta_end;
    job_bytes += order.size_bytes;
    job.orders.push_back(std::move(order));
  }

  awaits_slots_ = true;
  spec_.slots->Take(
      spec_.reader, CeilDiv(copied_bytes + delta_bytes, SlotPool::kSlotBytes), std::move(space),
      IfOk<std::vector<Slice>>([this, job = std::move(job)](std::vector<Slice> slots) mutable {
        awaits_slots_ = false;
        job.slots = std::move(slots);
        RunJob(std::move(job));
        Advance();
      }));
}

void Supply::RunJob(Preparation job) {
  const auto is_on_gpu = [](const SegmentRef& segment) { return segment && segment->gpu(); };
  const auto needs_gpu = [&](const Order& order) {
    return order.base_copy && is_on_gpu(order.base_copy->Hold(0).segment);
  };
  const parts::PartRef base_part = job.origin.base_part.lock();
  // A port that pins may have yet to register the slots.
  const auto pins = [](const std::shared_ptr<Port>& port) { return port->info().pins_memory; };
  const bool is_brief = job.segment->size_bytes() <= engine::kTinyBytes && job.orders.size() == 1 &&
                        std::ranges::none_of(spec_.ports, pins);
  Work kind = is_brief ? Work::kBrief : Work::kCompute;
  if (is_on_gpu(job.segment) || (base_part && is_on_gpu(base_part->segment)) ||
      std::ranges::any_of(job.orders, needs_gpu)) {
    kind = Work::kGpu;
  }
  ++jobs_;
  Offload(
      kind,
      [gpus = spec_.gpus, job = std::move(job)]() mutable {
        return Prepare(*gpus, std::move(job));
      },
      IfOk<Prepared>(std::bind_front(&Supply::OnPrepared, this)));
}

void Supply::OnPrepared(Prepared prepared) {
  --jobs_;
  std::ranges::move(prepared.ready, std::back_inserter(news_.ready));
  std::ranges::move(std::views::reverse(prepared.left), std::front_inserter(unprepared_));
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
