#include "client/pull/window.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/text.h"

namespace rdmad::pull {
namespace {

uintptr_t AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace

absl::StatusOr<std::unique_ptr<WindowReader>> WindowReader::Open(Spec spec,
                                                                 const tensors::Copies& copies) {
  GpuContext& context = spec.gpu->context();
  std::unique_ptr<WindowReader> reader(new WindowReader(std::move(spec)));
  reader->FormGroups(copies);
  RDMAD_ASSIGN_OR_RETURN(reader->own_stream_, context.NewStream());
  for (Slot& slot : reader->slots_) {
    RDMAD_RETURN_IF_ERROR(WithAdvice(reader->Allocate(slot),
                                     "Free some of the GPU's memory, or ask for a smaller window "
                                     "and for the largest tensors in several boxes"));
  }
  RDMAD_RETURN_IF_ERROR(reader->StartFilling(0));
  return reader;
}

void WindowReader::FormGroups(const tensors::Copies& copies) {
  std::vector<uintptr_t> starts;
  for (size_t i = 0; i < spec_.shards.size(); ++i) {
    const Shard& shard = spec_.shards[i];
    const uintptr_t end = AddressOf(shard.data) + ByteCount(shard.dtype, Box::Whole(shard.shape));
    if (groups_.empty() || end - groups_.back().address > spec_.size_bytes / kSlots) {
      groups_.push_back({.first_shard = i, .address = starts.emplace_back(AddressOf(shard.data))});
    }
    Group& group = groups_.back();
    group.end_shard = i + 1;
    group.size_bytes = end - group.address;
    Slot& slot = slots_.at((groups_.size() - 1) % kSlots);
    slot.size_bytes = std::max<uint64_t>({slot.size_bytes, group.size_bytes, 1});
  }
  std::vector<tensors::Copies> split = copies.SplitByTarget(starts);
  for (size_t i = 0; i < groups_.size(); ++i) groups_[i].copies = std::move(split[i]);
}

absl::Status WindowReader::Allocate(Slot& slot) const {
  if (slot.size_bytes == 0) return absl::OkStatus();
  auto memory =
      spec_.gpu->context().AllocateScratch(slot.size_bytes, GpuContext::Scratch::kOnDevice);
  RDMAD_RETURN_IF_ERROR(
      WithContext(memory.status(), "taking " + FormatBytes(slot.size_bytes) + " for a window"));
  slot.memory = *std::move(memory);
  return absl::OkStatus();
}

absl::Status WindowReader::StartFilling(size_t group) {
  if (group >= groups_.size()) return absl::OkStatus();
  Slot& slot = slots_.at(group % kSlots);
  if (slot.memory.use_count() > 1) {
    RDMAD_RETURN_IF_ERROR(WithAdvice(Allocate(slot), "Keep none of the tensors that it gives"));
  } else if (group >= kSlots) {
    // The caller has dropped the slot's tensors, but may have queued work that reads them, on any
    // CUDA stream.
    RDMAD_RETURN_IF_ERROR(spec_.gpu->context().WaitForAllStreams());
  }
  tensors::Copies& copies = groups_[group].copies;
  copies.MoveTargets(AddressOf(slot.memory.get()) - groups_[group].address, own_stream_.get());
  filled_ = std::async(std::launch::async | std::launch::deferred,
                       [&copies, &threads = spec_.loan->connection()->copy_threads()] {
                         return copies.Run(threads);
                       });
  return absl::OkStatus();
}

absl::StatusOr<std::optional<StagedTensors>> WindowReader::Next() {
  RDMAD_RETURN_IF_ERROR(spec_.loan->connection()->CheckNotForked());
  RDMAD_RETURN_IF_ERROR(failure_);
  auto tensors = Advance();
  failure_ = tensors.status();
  return tensors;
}

absl::StatusOr<std::optional<StagedTensors>> WindowReader::Advance() {
  if (next_ == groups_.size()) {
    RDMAD_RETURN_IF_ERROR(spec_.gpu->context().WaitForAllStreams());
    slots_ = {};
    if (spec_.on_all_read) std::exchange(spec_.on_all_read, nullptr)();
    return std::nullopt;
  }
  RDMAD_RETURN_IF_ERROR(filled_.get());
  const Group& group = groups_[next_];
  const std::shared_ptr<std::byte> memory = slots_.at(next_ % kSlots).memory;
  RDMAD_RETURN_IF_ERROR(StartFilling(++next_));

  StagedTensors tensors = {.owner = memory};
  for (size_t i = group.first_shard; i < group.end_shard; ++i) {
    Shard& shard = tensors.shards.emplace_back(std::move(spec_.shards[i]));
    shard.data = memory.get() + (AddressOf(shard.data) - group.address);
    shard.cuda_device = spec_.gpu->info().ordinal;
  }
  return tensors;
}

}  // namespace rdmad::pull
