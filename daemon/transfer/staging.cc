#include "daemon/transfer/staging.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/text.h"
#include "daemon/gpu/movement.h"

namespace rdmad {
namespace {

constexpr uint64_t kPieceAlignmentBytes = 64;

// A large piece lies within its pages as it will within its tensor, so that a client can map a
// tensor's pieces side by side instead of copying them.
uint64_t Place(const Piece& piece, uint64_t free_offset, const std::string& gpu) {
  if (!piece.wanted_offset_bytes || !gpu.empty()) return RoundUp(free_offset, kPieceAlignmentBytes);
  return free_offset + ((*piece.wanted_offset_bytes - free_offset) % kPageBytes);
}

}  // namespace

Staging::Staging(const NodeContext& context, const FoundVersion& found, Spec spec,
                 Receiver& receiver)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      plan_(std::move(spec.plan)),
      gpu_(std::move(spec.gpu)) {
  for (StagingRef& sibling : spec.siblings) borrowed_.push_back({std::move(sibling)});
  uint64_t size_bytes = 0;
  const auto version = std::make_shared<const FoundVersion>(found);
  std::map<std::string, Fetch::Spec> by_node;
  LocalCopy::Spec own = {version, plan_};
  pieces_.reserve(spec.pieces.size());
  for (const Piece* piece : spec.pieces) {
    if (by_id_.contains(piece->id)) continue;
    StagedPiece& staged = pieces_.emplace_back(StagedPiece{piece, Place(*piece, size_bytes, gpu_)});
    size_bytes = staged.offset_bytes + piece->size_bytes;
    by_id_[piece->id] = &staged;

    const wire::Process& holder = found.HolderOf(piece->rank);
    const auto lender = std::ranges::find_if(
        borrowed_, [&](const auto& from) { return from.sibling->Find(piece->id) != nullptr; });
    if (context.IsSelf(holder)) {
      own.pieces.push_back(&staged);
    } else if (lender != borrowed_.end()) {
      lender->pieces.push_back(&staged);
    } else {
      by_node.try_emplace(holder.node(), Fetch::Spec{version, plan_, holder})
          .first->second.pieces.push_back(&staged);
    }
  }
  std::erase_if(borrowed_, [](const auto& from) { return from.pieces.empty(); });
  unfinished_sources_ = by_node.size() + borrowed_.size() + (own.pieces.empty() ? 0 : 1);

  for (Borrowed& from : borrowed_) {
    from.sibling->WhenDone(
        Then<void>(std::bind_front(&Staging::OnSiblingDone, this, std::ref(from))));
  }

  // The leases are taken now, so that the version cannot go while this waits for memory.
  const auto on_done = std::bind_front(&Staging::OnSourceDone, this);
  for (auto& [node, fetch] : by_node) {
    fetches_.push_back(
        std::make_unique<Fetch>(context, std::move(fetch), receiver, Then<void>(on_done)));
  }
  if (!own.pieces.empty())
    local_copy_ = std::make_unique<LocalCopy>(context, std::move(own), Then<void>(on_done));
  const uint64_t same_reader =
      absl::Uint128Low64(spec.pieces.front()->id);  // It wants the same pieces.
  context.memory.Send(&Memory::Allocate,
                      Allocation{size_bytes, "a copy of " + found.Describe(), spec.memory_deadline,
                                 std::nullopt, same_reader, gpu_},
                      IfOk<Lent>(std::bind_front(&Staging::Start, this)));
}

void Staging::Start(Lent lent) {
  segment_ = std::move(lent.segment);
  gpu_ = segment_->gpu_uuid();
  host_staging_ = std::move(lent.host_staging);
  started_ = Now();
  for (const std::unique_ptr<Fetch>& fetch : fetches_) fetch->Start(segment_);
  if (local_copy_ != nullptr) local_copy_->Start(segment_);
  for (const Borrowed& from : borrowed_) {
    if (from.arrived) CopyFrom(*from.sibling, from.pieces);
  }
}

// NOT_FOUND has the reader start over. A sibling's failure may be of its own reader's making, and
// one that ended up in host memory can be shared as it is.
void Staging::OnSiblingDone(Borrowed& from, const absl::Status& result) {
  if (!result.ok()) return Finish(NotFound("%s", result.message()));
  if (from.sibling->Serves(gpu_)) return Finish(NotFound("another reader's copy has moved"));
  from.arrived = true;
  if (segment_ != nullptr) CopyFrom(*from.sibling, from.pieces);
}

void Staging::CopyFrom(const Staging& sibling, const std::vector<StagedPiece*>& pieces) {
  std::vector<std::pair<Slice, Slice>> copies;
  copies.reserve(pieces.size());
  for (const StagedPiece* staged : pieces) {
    copies.emplace_back(sibling.Find(staged->piece->id)->In(sibling.segment()),
                        staged->In(segment_));
  }
  const auto copy = [gpus = context_.gpus, copies = std::move(copies)]() -> absl::Status {
    for (const auto& [from, to] : copies) RDMAD_RETURN_IF_ERROR(CopySlice(*gpus, from, to));
    return absl::OkStatus();
  };
  Offload(Work::kGpu, copy, Then<void>([this, &sibling, &pieces](const absl::Status& result) {
            if (!result.ok()) return Finish(result);
            for (StagedPiece* staged : pieces)
              staged->transport = sibling.Find(staged->piece->id)->transport;
            routes_.insert(routes_.end(), sibling.routes().begin(), sibling.routes().end());
            OnSourceDone(result);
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
  return waits.empty() ? "it is being copied within this node" : ListSome(waits, 3);
}

void Staging::OnSourceDone(const absl::Status& result) {
  if (!result.ok() || --unfinished_sources_ == 0) Finish(result);
}

void Staging::Finish(const absl::Status& result) {
  ForgetCallbacks();
  result_ = result;
  transfer_time_ = Now() - started_;
  for (const std::unique_ptr<Fetch>& fetch : fetches_) {
    for (const auto& [transport, route] : fetch->routes()) routes_.push_back(route);
    if (host_staging_.empty()) host_staging_ = fetch->host_staging();
  }
  fetches_.clear();
  local_copy_.reset();
  borrowed_.clear();
  if (!result.ok()) segment_.reset();
  for (Reply<void>& waiter : std::exchange(waiters_, {})) waiter(result);
}

}  // namespace rdmad
