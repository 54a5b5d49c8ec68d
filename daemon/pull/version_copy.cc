#include "daemon/pull/version_copy.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/plan/documents.h"

namespace rdmad::pull {

VersionCopy::VersionCopy(const Dependencies& deps, Spec spec, CopyLayout::NewCopy layout,
                         Receiver& receiver)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      found_(std::move(spec.found)),
      plan_(std::move(spec.plan)),
      signature_(spec.signature),
      table_(std::move(layout.table)) {
  unfinished_sources_ = layout.fetches.size() + (layout.own.empty() ? 0 : 1);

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

  // The same reader wants the same pieces at each step, so the first piece's ID serves as its
  // affinity.
  const uint64_t same_reader = absl::Uint128Low64(table_->pieces().front().piece->id);
  const memory::Allocation allocation = {.size_bytes = layout.size_bytes,
                                         .purpose = "a copy of " + found_->Describe(),
                                         .deadline = spec.memory_deadline,
                                         .affinity = same_reader,
                                         .gpu = std::move(spec.gpu),
                                         .model = found_->model,
                                         .client = spec.client};
  deps_.memory.Send(&memory::Memory::Allocate, allocation,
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
  // A spare extent may be larger than was asked for.
  const uint64_t gpu_bytes =
      lent.on_gpu == nullptr ? 0 : std::min(lent.on_gpu->size_bytes(), lent.home->size_bytes());
  extents_ = {std::move(lent.home), std::move(lent.on_gpu), gpu_bytes};
  buffer_ = std::make_shared<memory::Buffer>(extents_, deps_.gpus);
  table_->SetBuffer(buffer_);
  deps_.memory.Send(&memory::Memory::PrepareSuccessor, extents_.home->id(), found_->version.keep());
  host_staging_ = std::move(lent.host_staging);
  started_ = Now();
  for (const std::unique_ptr<PeerFetch>& fetch : fetches_) fetch->Start(buffer_);
  if (local_gather_ != nullptr) local_gather_->Start(buffer_);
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
  if (buffer_ == nullptr) return "there is no memory for it yet";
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
    NoteReason(host_staging_, fetch->host_staging());
  }
  fetches_.clear();
  local_gather_.reset();
  if (!result.ok()) {
    table_->Withdraw();
    buffer_.reset();
  } else if (extents_.on_gpu != nullptr) {
    deps_.memory.Send(&memory::Memory::Cache, buffer_);
  }
  extents_ = {};
  for (Reply<void>& waiter : std::exchange(waiters_, {})) waiter(result);
}

}  // namespace rdmad::pull
