#include "client/push/streamed_push.h"

#include <algorithm>
#include <utility>

#include "client/push/aliases.h"
#include "client/push/quantiser.h"
#include "client/tensors/copies.h"
#include "client/tensors/fp8_shards.h"

namespace rdmad::push {
namespace {

// Returns the box of `shards[index]` that a copy holds before any CutParts are written.
std::optional<Box> FindWritten(absl::Span<const tensors::LocalShard> shards, size_t index) {
  const tensors::LocalShard& shard = shards[index];
  if (!shard.fp8) return shard.box;
  if (!shard.IsScales()) return tensors::FindUncutPart(shard);
  const std::optional<Box> uncut = tensors::FindUncutPart(shards[index - 1]);
  return uncut ? tensors::FindOwnScales(*shard.fp8, *uncut) : std::nullopt;
}

}  // namespace

StreamedPush::StreamedPush(std::shared_ptr<session::ClientState> client,
                           std::shared_ptr<session::Connection> connection,
                           std::shared_ptr<session::ModelHistory> model, PushOptions options)
    : client_(std::move(client)),
      connection_(std::move(connection)),
      model_(std::move(model)),
      options_(std::move(options)),
      expected_(client_->LastStream(model_->name().model())) {}

absl::StatusOr<std::unique_ptr<StreamedPush>> StreamedPush::Begin(
    std::shared_ptr<session::ClientState> client, std::shared_ptr<session::Connection> connection,
    std::shared_ptr<session::ModelHistory> model, PushOptions options) {
  std::unique_ptr<StreamedPush> push(new StreamedPush(std::move(client), std::move(connection),
                                                      std::move(model), std::move(options)));
  if (push->expected_ == nullptr) return push;
  PushOptions as_before = push->options_;
  as_before.aliases = push->expected_->aliases;
  auto part = OpenPart::Begin(push->connection_, *push->model_, push->expected_->set, as_before);
  push->over_ = !part.ok();
  RDMAD_ASSIGN_OR_RETURN(push->part_, std::move(part));
  return push;
}

absl::Status StreamedPush::Add(absl::Span<const Shard> shards) {
  RDMAD_RETURN_IF_ERROR(CheckOpen());
  RDMAD_ASSIGN_OR_RETURN(std::vector<tensors::LocalShard> checked, tensors::CheckShards(shards));
  absl::Status stored = Store(std::move(checked));
  if (!stored.ok()) GiveUp(stored.message());
  return stored;
}

absl::StatusOr<bool> StreamedPush::AddAsAlias(absl::Span<const Shard> shards,
                                              const std::string& target) {
  RDMAD_RETURN_IF_ERROR(CheckOpen());
  RDMAD_ASSIGN_OR_RETURN(const std::vector<tensors::LocalShard> checked,
                         tensors::CheckShards(shards));
  const std::vector<size_t> earlier = ListStored(target);
  const auto is_alike = [&](const tensors::LocalShard& shard, size_t index) {
    return (shard.IsScales() || shard.name == checked.front().name) &&
           shard.SameBoxAs(stored_[index]);
  };
  if (checked.empty() || !std::ranges::equal(checked, earlier, is_alike)) return false;
  RDMAD_ASSIGN_OR_RETURN(const bool repeats, RepeatsStored(checked, earlier));
  if (!repeats) return false;
  AddTies({{checked.front().name, target}}, options_.aliases);
  return true;
}

absl::StatusOr<std::shared_ptr<session::PendingCommit>> StreamedPush::Finish() {
  RDMAD_RETURN_IF_ERROR(CheckOpen());
  if (absl::Status whole = tensors::CheckFp8Boxes(stored_, options_.world_size); !whole.ok()) {
    GiveUp(whole.message());
    return whole;
  }
  over_ = true;
  const tensors::Home home = tensors::ChooseHome(given_bytes_);
  const bool as_expected = part_ != nullptr && stored_.size() == expected_->set.shards.size() &&
                           options_.aliases == expected_->aliases;
  if (!as_expected) RDMAD_RETURN_IF_ERROR(LeaveSegment());
  const bool is_new = !as_expected || home.gpu != expected_->set.home.gpu;
  tensors::ShardSet set =
      is_new ? tensors::ShardSet(std::move(stored_), home) : tensors::ShardSet();
  const CutParts cuts = std::exchange(cuts_, {});
  RDMAD_ASSIGN_OR_RETURN(
      auto commit,
      as_expected ? part_->Seal(cuts) : TakeSnapshot(connection_, *model_, set, cuts, options_));
  aside_.clear();
  if (is_new) client_->SetLastStream(model_->name().model(), {std::move(set), options_.aliases});
  RDMAD_RETURN_IF_ERROR(client_->Track(commit));
  return commit;
}

void StreamedPush::GiveUp(absl::string_view reason) {
  if (std::exchange(over_, true)) return;
  part_ != nullptr ? part_->GiveUp(reason) : AbortVersion(connection_, *model_, options_, reason);
  aside_.clear();
  cuts_ = {};
}

absl::Status StreamedPush::CheckOpen() const {
  RDMAD_RETURN_IF_ERROR(connection_->CheckNotForked());
  return over_ ? FailedPrecondition("this push has ended; begin another") : absl::OkStatus();
}

absl::Status StreamedPush::Store(std::vector<tensors::LocalShard> shards) {
  CutParts cuts(shards);
  tensors::CountBytes(shards, given_bytes_);
  if (part_ != nullptr) {
    const auto next = absl::MakeSpan(expected_->set.shards).subspan(stored_.size(), shards.size());
    const auto is_elsewhere = [segment = part_->place()](const tensors::LocalShard& shard) {
      return !tensors::CanCopy(shard.place, segment);
    };
    if (!std::ranges::equal(shards, next, &tensors::LocalShard::SameEntryAs) ||
        std::ranges::any_of(shards, is_elsewhere)) {
      RDMAD_RETURN_IF_ERROR(LeaveSegment());
    }
  }
  if (part_ != nullptr) {
    RDMAD_ASSIGN_OR_RETURN(const auto locations, part_->Append(shards));
    for (size_t i = 0; i < shards.size(); ++i)
      shards[i].MoveTo(locations[i].data, locations[i].place);
  } else {
    RDMAD_RETURN_IF_ERROR(MoveAside(absl::MakeSpan(shards)));
  }
  RDMAD_RETURN_IF_ERROR(cuts.Keep(connection_->copy_threads()));
  cuts_.Append(std::move(cuts), stored_.size());
  for (tensors::LocalShard& shard : shards) {
    stored_by_name_.emplace(shard.name, stored_.size());
    stored_.push_back(std::move(shard));
  }
  return absl::OkStatus();
}

// Returns the indexes in `stored_` of the name's shards, each followed by that of its scales if
// any.
std::vector<size_t> StreamedPush::ListStored(const std::string& name) const {
  std::vector<size_t> indexes;
  for (auto [entry, end] = stored_by_name_.equal_range(name); entry != end; ++entry) {
    const size_t next = entry->second + 1;
    indexes.push_back(entry->second);
    if (next < stored_.size() && stored_[next].IsScales()) indexes.push_back(next);
  }
  return indexes;
}

// Returns whether `shards` would be stored as the same bytes as the shards at `indexes`, which have
// the same boxes.
absl::StatusOr<bool> StreamedPush::RepeatsStored(absl::Span<const tensors::LocalShard> shards,
                                                 absl::Span<const size_t> indexes) const {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<Buffer> copies, CopyAside(shards));
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::optional<Box> written = FindWritten(shards, i);
    if (!written || written->Elements() == 0) continue;
    const tensors::LocalShard& stored = stored_[indexes[i]];
    RDMAD_ASSIGN_OR_RETURN(const std::vector<Buffer> fetched,
                           CopyAside({&stored, stored.place.on_host ? 0U : 1U}));
    std::byte* before = fetched.empty() ? stored.data : fetched.front().get();
    RDMAD_ASSIGN_OR_RETURN(const CopyOp op, PlanCopy(stored.dtype, *written, {before, stored.box},
                                                     {copies[i].get(), stored.box}));
    if (!SidesAreEqual(op)) return false;
  }
  CutParts cuts(shards);
  RDMAD_RETURN_IF_ERROR(cuts.Keep(connection_->copy_threads()));
  return cuts.Repeats(cuts_, indexes);
}

absl::StatusOr<std::vector<StreamedPush::Buffer>> StreamedPush::CopyAside(
    absl::Span<const tensors::LocalShard> shards) const {
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(shards));
  std::vector<Buffer> buffers;
  Quantiser quantiser;
  for (const tensors::LocalShard& shard : shards) {
    std::byte* dense =
        buffers.emplace_back(std::make_unique_for_overwrite<std::byte[]>(shard.size_bytes())).get();
    if (shard.AwaitsFp8()) {
      quantiser.Add(shard, dense);
    } else {
      RDMAD_ASSIGN_OR_RETURN(const CopyOp op, shard.PlanCopyTo(dense));
      RDMAD_RETURN_IF_ERROR(tensors::RunCopy(op, shard.place, {}, connection_->copy_threads()));
    }
  }
  RDMAD_RETURN_IF_ERROR(quantiser.Run({}, connection_->copy_threads()));
  return buffers;
}

absl::Status StreamedPush::MoveAside(absl::Span<tensors::LocalShard> shards) {
  RDMAD_ASSIGN_OR_RETURN(std::vector<Buffer> buffers, CopyAside(shards));
  for (size_t i = 0; i < shards.size(); ++i) {
    shards[i].MoveTo(aside_.emplace_back(std::move(buffers[i])).get());
  }
  return absl::OkStatus();
}

absl::Status StreamedPush::LeaveSegment() {
  if (part_ == nullptr) return absl::OkStatus();
  RDMAD_RETURN_IF_ERROR(MoveAside(absl::MakeSpan(stored_)));
  RDMAD_RETURN_IF_ERROR(part_->Withdraw());
  part_.reset();
  return absl::OkStatus();
}

}  // namespace rdmad::push
