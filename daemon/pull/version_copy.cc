#include "daemon/pull/version_copy.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/gpu/movement.h"
#include "daemon/plan/documents.h"

namespace rdmad::pull {

VersionCopy::VersionCopy(const Dependencies& deps, Spec spec, CopyLayout::NewCopy layout,
                         Receiver& receiver)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      found_(std::move(spec.found)),
      plan_(std::move(spec.plan)),
      signature_(spec.signature),
      gpu_(std::move(spec.gpu)),
      table_(std::move(layout.table)) {
  for (size_t i = 0; i < spec.siblings.size(); ++i) {
    if (layout.loans[i].empty()) continue;
    borrowed_.push_back({std::move(spec.siblings[i]), std::move(layout.loans[i])});
  }
  unfinished_sources_ = layout.fetches.size() + borrowed_.size() + (layout.own.empty() ? 0 : 1);
  for (Borrowed& from : borrowed_) {
    from.sibling->WhenDone(
        Then<void>(std::bind_front(&VersionCopy::OnSiblingDone, this, std::ref(from))));
  }

  // The leases are taken now, so that the version cannot go while this waits for memory.
  const auto on_done = std::bind_front(&VersionCopy::OnSourceDone, this);
  for (PeerFetch::Spec& fetch : layout.fetches) {
    fetches_.push_back(
        std::make_unique<PeerFetch>(deps, std::move(fetch), receiver, Then<void>(on_done)));
  }
  if (!layout.own.empty()) {
    local_gather_ = std::make_unique<LocalGather>(
        deps, LocalGather::Spec{found_, table_, std::move(layout.own)}, Then<void>(on_done));
  }
  KeepMetadata();

  // The same reader wants the same pieces at each step.
  const uint64_t same_reader = absl::Uint128Low64(table_->pieces().front().piece->id);
  allocation_ = {layout.size_bytes,    "a copy of " + found_->Describe(),
                 spec.memory_deadline, std::nullopt,
                 same_reader,          gpu_,
                 found_->model};
  Allocate();
}

void VersionCopy::Allocate() {
  deps_.memory.Send(&memory::Memory::Allocate, allocation_,
                    IfOk<memory::Lent>(std::bind_front(&VersionCopy::Start, this)));
}

void VersionCopy::KeepMetadata() {
  const plan::ContentId& id = found_->version.metadata();
  if (id.empty()) return;
  deps_.documents.Send(
      &plan::Documents::Get, id, found_->MetadataPeer(deps_),
      keeping_.Then<plan::DocumentRef>([this](const absl::StatusOr<plan::DocumentRef>& got) {
        metadata_ = got.value_or(nullptr);
      }));
}

void VersionCopy::Start(memory::Lent lent) {
  // A sibling that has no memory yet may need this very memory, so this waits without it.
  const auto is_homeless = [](const Borrowed& from) { return from.sibling->segment() == nullptr; };
  yielded_ = lent.segment->gpu() == nullptr && std::ranges::any_of(borrowed_, is_homeless);
  if (yielded_) return;

  segment_ = std::move(lent.segment);
  table_->SetSegment(segment_);
  deps_.memory.Send(&memory::Memory::PrepareSuccessor, segment_->id(), found_->version.keep());
  gpu_ = segment_->gpu_uuid();
  host_staging_ = std::move(lent.host_staging);
  started_ = Now();
  for (const std::unique_ptr<PeerFetch>& fetch : fetches_) fetch->Start(segment_);
  if (local_gather_ != nullptr) local_gather_->Start(segment_);
  for (const Borrowed& from : borrowed_) {
    if (from.arrived) CopyFrom(from);
  }
}

// NOT_FOUND has the reader start over. A sibling's failure may be of its own reader's making, and
// one that ended up in host memory can be shared as it is.
void VersionCopy::OnSiblingDone(Borrowed& from, const absl::Status& result) {
  if (!result.ok()) return Finish(NotFound("%s", result.message()));
  if (from.sibling->Serves(gpu_)) return Finish(NotFound("another reader's copy has moved"));
  from.arrived = true;
  if (segment_ != nullptr) CopyFrom(from);
  if (yielded_ && std::ranges::all_of(borrowed_, &Borrowed::arrived)) Allocate();
}

void VersionCopy::CopyFrom(const Borrowed& from) {
  std::vector<std::pair<Slice, Slice>> copies;
  copies.reserve(from.pieces.size());
  for (const auto& [theirs, ours] : from.pieces) {
    copies.emplace_back(theirs->In(from.sibling->segment()), ours->In(segment_));
  }
  const auto copy = [gpus = deps_.gpus, copies = std::move(copies)]() -> absl::Status {
    for (const auto& [source, target] : copies)
      RDMAD_RETURN_IF_ERROR(gpu::CopySlice(*gpus, source, target));
    return absl::OkStatus();
  };
  Offload(Work::kGpu, copy, Then<void>([this, &from](const absl::Status& result) {
            if (!result.ok()) return Finish(result);
            if (from.sibling->table()->withdrawn()) table_->Withdraw();
            for (const auto& [theirs, ours] : from.pieces) {
              ours->transport = theirs->transport;
              ours->checksum = theirs->checksum;
              ours->delta_bytes = theirs->delta_bytes;
              ours->state = engine::StagedPiece::State::kArrived;
            }
            const std::vector<v1::Route>& routes = from.sibling->routes();
            routes_.insert(routes_.end(), routes.begin(), routes.end());
            OnSourceDone(result);
          }));
}

void VersionCopy::WhenDone(Reply<void> reply) {
  if (result_) return reply(*result_);
  Enlist(waiters_, std::move(reply));
}

bool VersionCopy::HasRelayable() const {
  return !table_->withdrawn() &&
         std::ranges::any_of(table_->pieces(), &engine::StagedPiece::checked);
}

std::vector<const plan::Piece*> VersionCopy::ListRelayable() const {
  std::vector<const plan::Piece*> relayable;
  for (const engine::StagedPiece& staged : table_->pieces()) {
    if (staged.checked() && !table_->withdrawn()) relayable.push_back(staged.piece);
  }
  return relayable;
}

std::string VersionCopy::DescribeWait() const {
  if (result_) return {};
  if (segment_ == nullptr) return "there is no memory for it yet";
  std::vector<std::string> waits;
  for (const std::unique_ptr<PeerFetch>& fetch : fetches_) {
    if (!fetch->complete()) waits.push_back(fetch->DescribeWait());
  }
  return waits.empty() ? "it is being copied within this node" : ListSome(waits, 3);
}

void VersionCopy::OnSourceDone(const absl::Status& result) {
  if (!result.ok()) return Finish(result);
  if (--unfinished_sources_ == 0) Finish(result);
}

void VersionCopy::Finish(const absl::Status& result) {
  ForgetCallbacks();
  result_ = result;
  transfer_time_ = Now() - started_;
  for (const std::unique_ptr<PeerFetch>& fetch : fetches_) {
    for (const auto& [source, route] : fetch->routes()) routes_.push_back(route);
    if (host_staging_.empty()) host_staging_ = fetch->host_staging();
  }
  fetches_.clear();
  local_gather_.reset();
  borrowed_.clear();
  if (!result.ok()) {
    table_->Withdraw();
    segment_.reset();
  }
  for (Reply<void>& waiter : std::exchange(waiters_, {})) waiter(result);
}

}  // namespace rdmad::pull
