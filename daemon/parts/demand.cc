#include "daemon/parts/demand.h"

#include <utility>

namespace rdmad::parts {
namespace {

// Long enough that readers which skip a few versions keep their pieces, and short enough that a
// fleet which has gone is soon forgotten.
constexpr uint64_t kStepsRemembered = 8;

uint64_t MemoryOf(const plan::Piece& piece) {
  uint64_t bytes = (2 * sizeof(piece)) + (piece.cuts.size() * sizeof(uint32_t));
  for (const plan::Cuts::Series& series : piece.cuts.series()) {
    bytes += sizeof(series) + (2 * series.box.dimensions() * sizeof(int64_t));
  }
  return bytes;
}

// Enough for several fleets with layouts of their own, yet small beside the part and its layout.
uint64_t MostMemoryFor(const plan::PartIndex& part) {
  return kMiB + (part.size_bytes / 64) + (kKiB * part.layout->shards.size());
}

}  // namespace

std::shared_ptr<const plan::Piece> Demand::Find(Fingerprint id) {
  const MutexLock lock(mutex_);
  asked_ = true;
  const auto found = places_.find(id);
  if (found == places_.end()) return nullptr;
  const auto [group, index] = found->second;
  group->last_asked[index] = step_;
  return {group->pieces, &(*group->pieces)[index]};
}

void Demand::Add(std::vector<plan::Piece> pieces) {
  const MutexLock lock(mutex_);
  std::erase_if(pieces, [this](const plan::Piece& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return places_.contains(piece.id);
  });
  uint64_t memory_bytes = 0;
  for (const plan::Piece& piece : pieces) memory_bytes += MemoryOf(piece);
  if (pieces.empty() || memory_bytes_ + memory_bytes > MostMemoryFor(*part_)) return;

  Group& group = groups_.emplace_back();
  group.last_asked.assign(pieces.size(), step_);
  group.pieces = std::make_shared<const std::vector<plan::Piece>>(std::move(pieces));
  group.memory_bytes = memory_bytes;
  memory_bytes_ += memory_bytes;
  for (size_t i = 0; const plan::Piece& piece : *group.pieces) places_[piece.id] = {&group, i++};
}

std::optional<plan::ArrangementRef> Demand::BeginStep() {
  const MutexLock lock(mutex_);
  if (std::exchange(asked_, false)) ++step_;
  groups_.remove_if([this](const Group& group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!IsStale(group)) return false;
    for (const plan::Piece& piece : *group.pieces) places_.erase(piece.id);
    memory_bytes_ -= group.memory_bytes;
    return true;
  });
  if (ListGroups() != arranged_for_) return std::nullopt;
  return arrangement_;
}

plan::ArrangementRef Demand::Arrange(const plan::Workspace& workspace) {
  std::vector<plan::PieceList> wanted;
  {
    const MutexLock lock(mutex_);
    wanted = ListGroups();
  }
  plan::ArrangementRef made = plan::Arrangement::Make(part_, wanted, workspace);
  const MutexLock lock(mutex_);
  arranged_for_ = std::move(wanted);
  return arrangement_ = std::move(made);
}

// A group is stale if most of its bytes are. A new layout often shares a few pieces with an old
// one, and those must not keep the old group alive.
bool Demand::IsStale(const Group& group) const {
  int64_t lead_bytes = 0;
  for (size_t i = 0; const plan::Piece& piece : *group.pieces) {
    const auto size = static_cast<int64_t>(piece.size_bytes);
    lead_bytes += step_ - group.last_asked[i++] > kStepsRemembered ? size : -size;
  }
  return lead_bytes > 0;
}

std::vector<plan::PieceList> Demand::ListGroups() const {
  std::vector<plan::PieceList> lists;
  lists.reserve(groups_.size());
  for (const Group& group : groups_) lists.push_back(group.pieces);
  return lists;
}

std::shared_ptr<Demand> Demands::Find(const ModelKey& model, const plan::PartIndexRef& part) {
  if (demands_.size() >= sweep_at_) {
    std::erase_if(demands_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = 2 * (demands_.size() + 1);
  }
  std::weak_ptr<Demand>& known = demands_[{model, part->rank, part->layout->document->id}];
  std::shared_ptr<Demand> demand = known.lock();
  if (demand == nullptr) known = demand = std::make_shared<Demand>(part);
  return demand;
}

}  // namespace rdmad::parts
