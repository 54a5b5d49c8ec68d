#include "daemon/pull/version_copy.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/text.h"
#include "daemon/gpu/movement.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/piece_list.h"

namespace rdmad::pull {
namespace {

constexpr uint64_t kPieceAlignmentBytes = 64;

// A large piece lies within its pages as it will within its tensor, so that a client can map a
// tensor's pieces side by side instead of copying them.
uint64_t Place(const plan::Piece& piece, uint64_t free_offset, const std::string& gpu) {
  if (!piece.wanted_offset_bytes || !gpu.empty()) return RoundUp(free_offset, kPieceAlignmentBytes);
  return free_offset + ((*piece.wanted_offset_bytes - free_offset) % kPageBytes);
}

// A source makes deltas against one version, so a fetch keeps to the first that has a base for it.
void FindBase(const std::vector<VersionCopyRef>& copies, engine::StagedPiece& staged,
              PeerFetch::Spec& fetch) {
  for (const VersionCopyRef& copy : copies) {
    const wire::Version& version = copy->found().version;
    if (fetch.base != nullptr && catalog::IdOf(*fetch.base) != catalog::IdOf(version)) continue;
    const engine::StagedPiece* same = copy->table()->FindChecked(staged.piece->id);
    // An ID names cuts, which under another layout may be of other tensors.
    if (same == nullptr || same->piece->size_bytes != staged.piece->size_bytes) continue;
    staged.base = {copy->table(), same->offset_bytes, same->checksum.value()};
    if (fetch.base == nullptr) fetch.base = std::make_shared<const wire::Version>(version);
    return;
  }
}

}  // namespace

VersionCopy::VersionCopy(const Dependencies& deps, const FoundVersion& found, Spec spec,
                         Receiver& receiver)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      found_(std::make_shared<const FoundVersion>(found)),
      plan_(std::move(spec.plan)),
      signature_(spec.signature),
      gpu_(std::move(spec.gpu)),
      table_(std::make_shared<engine::PieceTable>(found.model, found.version.number(), plan_,
                                                  spec.pieces.size())) {
  for (VersionCopyRef& sibling : spec.siblings) borrowed_.push_back({std::move(sibling)});
  uint64_t size_bytes = 0;
  std::map<std::string, PeerFetch::Spec> by_node;
  LocalGather::Spec own = {found_, table_};
  for (const plan::Piece* piece : spec.pieces) {
    engine::StagedPiece* staged = table_->Add(*piece, Place(*piece, size_bytes, gpu_));
    if (staged == nullptr) continue;
    size_bytes = staged->offset_bytes + piece->size_bytes;
    const wire::Process& holder = found.HolderOf(piece->rank);
    const auto lender = std::ranges::find_if(
        borrowed_, [&](const auto& from) { return from.sibling->Find(piece->id) != nullptr; });
    if (deps.IsSelf(holder)) {
      own.pieces.push_back(staged);
    } else if (lender != borrowed_.end()) {
      lender->pieces.emplace_back(lender->sibling->Find(piece->id), staged);
    } else {
      PeerFetch::Spec& fetch = by_node[holder.node()];
      if (fetch.pieces.empty()) fetch = {found_, table_, signature_, holder};
      FindBase(spec.bases, *staged, fetch);
      fetch.pieces.push_back(staged);
    }
  }
  std::erase_if(borrowed_, [](const auto& from) { return from.pieces.empty(); });
  unfinished_sources_ = by_node.size() + borrowed_.size() + (own.pieces.empty() ? 0 : 1);

  for (Borrowed& from : borrowed_) {
    from.sibling->WhenDone(
        Then<void>(std::bind_front(&VersionCopy::OnSiblingDone, this, std::ref(from))));
  }

  // The leases are taken now, so that the version cannot go while this waits for memory.
  StartFetches(std::move(by_node), receiver);
  if (!own.pieces.empty()) {
    local_gather_ = std::make_unique<LocalGather>(
        deps, std::move(own), Then<void>(std::bind_front(&VersionCopy::OnSourceDone, this)));
  }
  KeepMetadata();

  const uint64_t same_reader =
      absl::Uint128Low64(spec.pieces.front()->id);  // It wants the same pieces.
  allocation_ = {size_bytes,           "a copy of " + found.Describe(),
                 spec.memory_deadline, std::nullopt,
                 same_reader,          gpu_,
                 found.model};
  Allocate();
}

void VersionCopy::Allocate() {
  deps_.memory.Send(&memory::Memory::Allocate, allocation_,
                    IfOk<memory::Lent>(std::bind_front(&VersionCopy::Start, this)));
}

void VersionCopy::StartFetches(std::map<std::string, PeerFetch::Spec> by_node, Receiver& receiver) {
  // A line is named by all that the plan wants of a holder, whichever staging here brings it.
  std::map<uint32_t, uint64_t> lines;
  for (const plan::Piece& piece : plan_->pieces) {
    lines[found_->version.parts(piece.rank).holder()] += plan::SignatureOf({&piece, 1});
  }
  for (auto& [node, fetch] : by_node) {
    const wire::Version::Part& part = found_->version.parts(fetch.pieces.front()->piece->rank);
    fetch.line = lines.at(part.holder()) + static_cast<uint64_t>(catalog::IdOf(found_->version));
    fetches_.push_back(
        std::make_unique<PeerFetch>(deps_, std::move(fetch), receiver,
                                    Then<void>(std::bind_front(&VersionCopy::OnSourceDone, this))));
  }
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

std::vector<const plan::Piece*> VersionCopy::ListRelayable() const {
  std::vector<const plan::Piece*> relayable;
  for (const engine::StagedPiece& staged : table_->pieces()) {
    if (staged.arrived() && staged.checksum && !table_->withdrawn())
      relayable.push_back(staged.piece);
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
