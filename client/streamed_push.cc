#include "client/streamed_push.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "client/aliases.h"
#include "client/copies.h"

namespace rdmad::internal {

StreamedPush::StreamedPush(std::shared_ptr<ClientState> client,
                           std::shared_ptr<Connection> connection, v1::ModelName name,
                           PushOptions options)
    : client_(std::move(client)),
      connection_(std::move(connection)),
      name_(std::move(name)),
      options_(std::move(options)),
      expected_(client_->LastStream(name_.model())) {}

absl::StatusOr<std::unique_ptr<StreamedPush>> StreamedPush::Begin(
    std::shared_ptr<ClientState> client, std::shared_ptr<Connection> connection, v1::ModelName name,
    PushOptions options) {
  std::unique_ptr<StreamedPush> push(new StreamedPush(std::move(client), std::move(connection),
                                                      std::move(name), std::move(options)));
  if (push->expected_ == nullptr) return push;
  PushOptions as_before = push->options_;
  as_before.aliases = push->expected_->aliases;
  auto part = OpenPart::Begin(push->connection_, push->name_, push->expected_->shards,
                              push->expected_->home, as_before);
  push->over_ = !part.ok();
  RDMAD_ASSIGN_OR_RETURN(push->part_, std::move(part));
  return push;
}

absl::Status StreamedPush::Add(absl::Span<const Shard> shards) {
  RDMAD_RETURN_IF_ERROR(CheckOpen());
  RDMAD_ASSIGN_OR_RETURN(std::vector<LocalShard> checked, CheckShards(shards));
  absl::Status stored = Store(std::move(checked));
  if (!stored.ok()) GiveUp(stored.message());
  return stored;
}

absl::StatusOr<bool> StreamedPush::AddAsAlias(absl::Span<const Shard> shards,
                                              const std::string& target) {
  RDMAD_RETURN_IF_ERROR(CheckOpen());
  RDMAD_ASSIGN_OR_RETURN(const std::vector<LocalShard> checked, CheckShards(shards));
  if (checked.empty() || checked.size() != stored_by_name_.count(target)) return false;
  auto earlier = stored_by_name_.lower_bound(target);
  for (const LocalShard& shard : checked) {
    const LocalShard& stored = stored_[(earlier++)->second];
    if (shard.name != checked.front().name || !shard.SameBoxAs(stored)) return false;
    RDMAD_ASSIGN_OR_RETURN(const Buffer copy, CopyAside(shard));
    RDMAD_ASSIGN_OR_RETURN(const Buffer earlier_copy,
                           stored.place.on_host ? Buffer() : CopyAside(stored));
    const std::byte* before = stored.place.on_host ? stored.data : earlier_copy.get();
    if (std::memcmp(copy.get(), before, shard.size_bytes()) != 0) return false;
  }
  AddTies({{checked.front().name, target}}, options_.aliases);
  return true;
}

absl::StatusOr<std::shared_ptr<PendingCommit>> StreamedPush::Finish() {
  RDMAD_RETURN_IF_ERROR(CheckOpen());
  over_ = true;
  const Home home = ChooseHome(given_bytes_);
  const bool as_expected = part_ != nullptr && stored_.size() == expected_->shards.size() &&
                           options_.aliases == expected_->aliases;
  if (!as_expected) RDMAD_RETURN_IF_ERROR(LeaveSegment());
  RDMAD_ASSIGN_OR_RETURN(
      auto commit,
      as_expected ? part_->Seal() : TakeSnapshot(connection_, name_, stored_, home, options_));
  aside_.clear();
  if (!as_expected || home.gpu != expected_->home.gpu) {
    client_->SetLastStream(name_.model(), {std::move(stored_), options_.aliases, home});
  }
  client_->Track(commit);
  return commit;
}

void StreamedPush::GiveUp(absl::string_view reason) {
  if (std::exchange(over_, true)) return;
  if (part_ == nullptr && options_.world_size > 1) {  // Only a rank that has begun can say why.
    options_.aliases.clear();
    options_.timeout = std::min(options_.timeout, kAnswerGrace);
    auto empty = OpenPart::Begin(connection_, name_, {}, {}, options_);
    if (empty.ok()) part_ = *std::move(empty);
  }
  if (part_ != nullptr) part_->GiveUp(reason);
  aside_.clear();
}

absl::Status StreamedPush::CheckOpen() const {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  return over_ ? FailedPrecondition("this push has ended; begin another") : absl::OkStatus();
}

absl::Status StreamedPush::Store(std::vector<LocalShard> shards) {
  CountBytes(shards, given_bytes_);
  if (part_ != nullptr) {
    const auto next = absl::MakeSpan(expected_->shards).subspan(stored_.size(), shards.size());
    const auto is_elsewhere = [segment = part_->place()](const LocalShard& shard) {
      return !CanCopy(shard.place, segment);
    };
    if (!std::ranges::equal(shards, next, &LocalShard::SameEntryAs) ||
        std::ranges::any_of(shards, is_elsewhere)) {
      RDMAD_RETURN_IF_ERROR(LeaveSegment());
    }
  }
  std::vector<std::byte*> places;
  if (part_ != nullptr) {
    RDMAD_ASSIGN_OR_RETURN(places, part_->Append(shards));
  } else {
    for (const LocalShard& shard : shards) {
      RDMAD_ASSIGN_OR_RETURN(aside_.emplace_back(), CopyAside(shard));
      places.push_back(aside_.back().get());
    }
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    stored_by_name_.emplace(shards[i].name, stored_.size());
    stored_.emplace_back(std::move(shards[i]))
        .MoveTo(places[i], part_ != nullptr ? part_->place() : Place());
  }
  return absl::OkStatus();
}

absl::StatusOr<StreamedPush::Buffer> StreamedPush::CopyAside(const LocalShard& shard) const {
  Buffer buffer = std::make_unique_for_overwrite<std::byte[]>(shard.size_bytes());
  RDMAD_ASSIGN_OR_RETURN(const CopyOp op, shard.PlanCopyTo(buffer.get()));
  RDMAD_RETURN_IF_ERROR(CheckGpuMemory({&shard, 1}));
  RDMAD_RETURN_IF_ERROR(RunCopy(op, shard.place, {}, connection_->copy_threads()));
  return buffer;
}

absl::Status StreamedPush::LeaveSegment() {
  if (part_ == nullptr) return absl::OkStatus();
  for (LocalShard& shard : stored_) {
    RDMAD_ASSIGN_OR_RETURN(aside_.emplace_back(), CopyAside(shard));
    shard.MoveTo(aside_.back().get());
  }
  RDMAD_RETURN_IF_ERROR(part_->Withdraw());
  part_.reset();
  return absl::OkStatus();
}

}  // namespace rdmad::internal
