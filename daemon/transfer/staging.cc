#include "daemon/transfer/staging.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/text.h"
#include "daemon/store/memory.h"

namespace rdmad {
namespace {

constexpr uint64_t kPieceAlignmentBytes = 64;

// A large piece lies within its pages as it will within its tensor, so that a client can map a
// tensor's pieces side by side instead of copying them.
uint64_t Place(const Piece& piece, uint64_t free_offset) {
  if (!piece.wanted_offset_bytes) return RoundUp(free_offset, kPieceAlignmentBytes);
  return free_offset + ((*piece.wanted_offset_bytes - free_offset) % kPageBytes);
}

}  // namespace

Staging::Staging(const NodeContext& context, const FoundVersion& found, PlanRef plan,
                 const std::vector<const Piece*>& pieces, absl::Time memory_deadline,
                 ReceiveCounters& counters)
    : Activity(context.scheduler.mailbox()), plan_(std::move(plan)) {
  uint64_t size_bytes = 0;
  const auto version = std::make_shared<const FoundVersion>(found);
  std::map<std::string, Fetch::Spec> by_node;
  pieces_.reserve(pieces.size());
  for (const Piece* piece : pieces) {
    if (by_id_.contains(piece->id)) continue;
    StagedPiece& staged = pieces_.emplace_back(StagedPiece{piece, Place(*piece, size_bytes)});
    size_bytes = staged.offset_bytes + piece->size_bytes;
    by_id_[piece->id] = &staged;

    const wire::Process& holder = found.HolderOf(piece->rank);
    by_node.try_emplace(holder.node(), Fetch::Spec{version, plan_, holder})
        .first->second.pieces.push_back(&staged);
  }

  // The leases are taken now, so that the version cannot go while this waits for memory.
  for (auto& [node, spec] : by_node) {
    fetches_.push_back(
        std::make_unique<Fetch>(context, std::move(spec), counters,
                                Then<void>(std::bind_front(&Staging::OnFetched, this))));
  }
  const uint64_t same_reader = absl::Uint128Low64(pieces.front()->id);  // It wants the same pieces.
  context.memory.Send(&Memory::Allocate,
                      Allocation{size_bytes, "a copy of " + found.Describe(), memory_deadline,
                                 std::nullopt, same_reader},
                      IfOk<SegmentRef>([this](SegmentRef segment) {
                        segment_ = std::move(segment);
                        started_ = Now();
                        for (const std::unique_ptr<Fetch>& fetch : fetches_) fetch->Start(segment_);
                      }));
}

const StagedPiece* Staging::Find(Fingerprint piece) const {
  const auto found = by_id_.find(piece);
  return found == by_id_.end() || (result_ && !result_->ok()) ? nullptr : found->second;
}

void Staging::WhenDone(Reply<void> reply) {
  if (result_) return reply(*result_);
  waiters_.push_back(std::move(reply));
}

std::string Staging::DescribeWait() const {
  if (result_) return {};
  if (segment_ == nullptr) return "there is no memory for it yet";
  std::vector<std::string> waits;
  for (const std::unique_ptr<Fetch>& fetch : fetches_) {
    if (!fetch->complete()) waits.push_back(fetch->DescribeWait());
  }
  return ListSome(waits, 3);
}

void Staging::OnFetched(const absl::Status& result) {
  if (!result.ok() || std::ranges::all_of(fetches_, &Fetch::complete)) Finish(result);
}

void Staging::Finish(const absl::Status& result) {
  ForgetCallbacks();
  result_ = result;
  transfer_time_ = Now() - started_;
  if (!result.ok()) {
    fetches_.clear();
    segment_.reset();
  }
  for (Reply<void>& waiter : std::exchange(waiters_, {})) waiter(result);
}

}  // namespace rdmad
