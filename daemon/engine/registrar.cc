#include "daemon/engine/registrar.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/status.h"
#include "daemon/base/log.h"

namespace rdmad::engine {
namespace {

// Each registration keeps a core busy. This many together register faster than a NIC can read.
constexpr size_t kMostJobs = 16;

// Returns a null Hold if the port has no room for the window, and an error if it has no room for
// the slots either.
absl::StatusOr<Hold> RegisterOrFallBack(Port& port, const Slice& window, SlotPool& slots) {
  const auto register_slots = [&]() -> absl::Status {
    RDMAD_ASSIGN_OR_RETURN(const SegmentRef space, slots.segment());
    return port.Register(Slice::Of(space)).status();
  };
  if (window.segment->size_bytes() > std::min(slots.capacity_bytes(), port.info().chunk_bytes)) {
    register_slots().IgnoreError();  // First, since the segment could use up the room.
  }
  absl::StatusOr<Hold> hold = port.Register(window);
  if (hold.ok()) return hold;
  RDMAD_RETURN_IF_ERROR(register_slots());
  return Hold();
}

}  // namespace

Windows::Windows(const Ports& ports) {
  for (const std::shared_ptr<Port>& port : ports) {
    if (!port->info().pins_memory()) continue;
    step_bytes_ = std::min(step_bytes_, std::max(port->info().chunk_bytes, plan::kMaxPieceBytes));
  }
}

Slice Windows::SliceOf(const SegmentRef& segment, size_t index) const {
  const uint64_t start = index * step_bytes_;
  const uint64_t rest = segment->size_bytes() - start;
  return {segment, start, std::min(rest, std::min(rest, step_bytes_) + plan::kMaxPieceBytes)};
}

Registrar::Registrar(std::shared_ptr<Mailbox> owner, Ports ports, std::shared_ptr<SlotPool> slots)
    : Activity(std::move(owner)),
      ports_(std::move(ports)),
      slots_(std::move(slots)),
      shortage_is_news_(std::ranges::none_of(
          ports_, [](const auto& port) { return port->FindShortage().has_value(); })) {}

std::vector<RailSet> Registrar::SplitByPort(RailSet rails) const {
  std::vector<RailSet> sets;
  for (size_t rail = 0; rail < ports_.size(); ++rail) {
    if ((rails & Only(rail)) == 0) continue;
    const auto same = std::ranges::find(
        sets, ports_[rail], [this](RailSet set) { return ports_[std::countr_zero(set)]; });
    (same == sets.end() ? sets.emplace_back() : *same) |= Only(rail);
  }
  return sets;
}

std::optional<Registrar::Registered> Registrar::Find(const Slice& window, RailSet rails) const {
  Registered found;
  for (const RailSet set : SplitByPort(rails)) {
    Hold hold = ports_[std::countr_zero(set)]->FindRegistered(window);
    if (hold == nullptr) return std::nullopt;
    found.rails |= set;
    found.holds.push_back(std::move(hold));
  }
  return found;
}

void Registrar::Register(const Slice& window, RailSet rails, Reply<Registered> reply) {
  const std::vector<RailSet> sets = SplitByPort(rails);
  const auto request =
      std::make_shared<Request>(Request{window, {}, sets.size(), std::move(reply)});
  for (const RailSet set : sets) waiting_.push_back({request, set});
  StartJobs();
}

void Registrar::StartJobs() {
  for (; !waiting_.empty() && running_ < kMostJobs; waiting_.pop_front()) {
    const Job& job = waiting_.front();
    ++running_;
    Offload(
        Work::kBlocking,
        [port = ports_[std::countr_zero(job.rails)], window = job.request->window, slots = slots_] {
          return Verdict{RegisterOrFallBack(*port, window, *slots)};
        },
        Then<Verdict>(std::bind_front(&Registrar::OnJobDone, this, job)));
  }
}

void Registrar::OnJobDone(const Job& job, const absl::StatusOr<Verdict>& verdict) {
  --running_;
  Registered& result = job.request->result;
  if (!verdict.ok()) {
    job.request->reply(verdict.status());  // The workers failed, not the port.
  } else if (const absl::StatusOr<Hold>& hold = verdict->hold; !hold.ok()) {
    result.obstacle = {static_cast<size_t>(std::countr_zero(job.rails)), hold.status()};
  } else if (*hold != nullptr) {
    result.rails |= job.rails;
    result.holds.push_back(*hold);
  } else if (const auto shortage = ports_[std::countr_zero(job.rails)]->FindShortage();
             shortage && std::exchange(shortage_is_news_, false)) {
    LogWarning("some weights will be copied through a pool: %s", shortage->ToString());
  }
  if (--job.request->unanswered == 0) job.request->reply(std::move(result));
  StartJobs();
}

}  // namespace rdmad::engine
