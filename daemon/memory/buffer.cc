#include "daemon/memory/buffer.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/gpu/movement.h"

namespace rdmad::memory {
namespace {

// A write-back copies the whole aligned batch around the wanted bytes, so a reader that goes piece
// by piece waits for the GPU about twice for each GB. One batch takes 10 to 20 ms over PCIe.
constexpr uint64_t kWriteBackBytes = 512 * kMiB;

// How long to wait for another thread's write-back. The first batch is slow, since it also faults
// in and pins the home's pages. But a hung GPU must not keep every worker waiting (ALONE).
constexpr absl::Duration kWriteBackPatience = absl::Seconds(30);

}  // namespace

Buffer::Buffer(Extents extents, std::shared_ptr<gpu::Gpus> gpus)
    : home_(std::move(extents.home)),
      gpus_(extents.on_gpu == nullptr ? nullptr : std::move(gpus)),
      on_gpu_(std::move(extents.on_gpu)),
      gpu_bytes_(extents.gpu_bytes) {}

Extents Buffer::Hold() const {
  const MutexLock lock(mutex_);
  return {home_, on_gpu_, gpu_bytes_};
}

std::string Buffer::gpu() const {
  const MutexLock lock(mutex_);
  return on_gpu_ == nullptr ? "" : on_gpu_->gpu_uuid();
}

uint64_t Buffer::gpu_bytes() const {
  const MutexLock lock(mutex_);
  return gpu_bytes_;
}

void Buffer::MarkOnlyOnGpu(uint64_t offset_bytes, uint64_t size_bytes) {
  if (size_bytes == 0) return;
  const MutexLock lock(mutex_);
  uint64_t end = offset_bytes + size_bytes;
  if (const auto next = only_on_gpu_.extract(end)) end = next.mapped();
  const auto after = only_on_gpu_.lower_bound(offset_bytes);
  if (after != only_on_gpu_.begin() && std::prev(after)->second == offset_bytes) {
    std::prev(after)->second = end;
  } else {
    only_on_gpu_.emplace_hint(after, offset_bytes, end);
  }
}

bool Buffer::IsAtHome(uint64_t offset_bytes, uint64_t size_bytes) const {
  if (gpus_ == nullptr) return true;
  const MutexLock lock(mutex_);
  const auto first = FindOnlyOnGpu(offset_bytes);
  return first == only_on_gpu_.end() || first->first >= offset_bytes + size_bytes;
}

Buffer::Ranges::const_iterator Buffer::FindOnlyOnGpu(uint64_t offset_bytes) const {
  const auto after = only_on_gpu_.upper_bound(offset_bytes);
  const bool is_within = after != only_on_gpu_.begin() && std::prev(after)->second > offset_bytes;
  return is_within ? std::prev(after) : after;
}

absl::StatusOr<Slice> Buffer::ReadAtHome(uint64_t offset_bytes, uint64_t size_bytes) {
  if (!IsAtHome(offset_bytes, size_bytes)) {
    RDMAD_RETURN_IF_ERROR(WriteBack(offset_bytes, offset_bytes + size_bytes));
  }
  return Slice{home_, offset_bytes, size_bytes};
}

absl::StatusOr<Slice> Buffer::ReadFrom(const Gpu& reader, uint64_t offset_bytes,
                                       uint64_t size_bytes) {
  Slice found = Hold().Find(offset_bytes, size_bytes);
  if (found.segment != home_ && gpu::AddressFor(*gpus_, reader, found) != nullptr) return found;
  return ReadAtHome(offset_bytes, size_bytes);
}

Buffer::Occupancy Buffer::MeasureExtent() const {
  const MutexLock lock(mutex_);
  return on_gpu_ == nullptr ? Occupancy()
                            : Occupancy{on_gpu_->size_bytes(), on_gpu_.use_count() > 1};
}

absl::Status Buffer::WriteBackSome() {
  MutexLock lock(mutex_);
  if (only_on_gpu_.empty()) return absl::OkStatus();
  const uint64_t first = only_on_gpu_.begin()->first;
  lock.Unlock();
  return WriteBack(first, first + 1);
}

absl::Status Buffer::DropExtent() {
  RDMAD_RETURN_IF_ERROR(ReadAtHome(0, home_->size_bytes()).status());
  SegmentRef dropped;
  const MutexLock lock(mutex_);
  if (on_gpu_.use_count() == 1 && only_on_gpu_.empty()) {
    dropped = std::move(on_gpu_);
    gpu_bytes_ = 0;
  }
  return absl::OkStatus();
}

// Copies only the ranges in `only_on_gpu_`, because a transfer may be writing to the home between
// them.
absl::Status Buffer::WriteBack(uint64_t start, uint64_t end) {
  MutexLock lock(mutex_);
  const auto is_free = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !is_writing_; };
  if (is_stuck_ || !written_.WaitFor(mutex_, kWriteBackPatience, is_free)) {
    is_stuck_ = true;
    return Diagnose(Problem::kGpuFailed, DeadlineExceeded("CUDA did not answer within %s",
                                                          FormatSeconds(kWriteBackPatience)));
  }
  if (const auto first = FindOnlyOnGpu(start); first == only_on_gpu_.end() || first->first >= end) {
    return absl::OkStatus();
  }
  start -= start % kWriteBackBytes;
  end = RoundUp(end, kWriteBackBytes);

  // A non-owning pointer, so that the extent does not count as held. It cannot be dropped while any
  // range is marked.
  const SegmentRef source(SegmentRef(), on_gpu_.get());
  gpu::SliceBatch batch;
  for (auto range = FindOnlyOnGpu(start); range != only_on_gpu_.end() && range->first < end;
       ++range) {
    const uint64_t from = std::max(range->first, start);
    const uint64_t size = std::min(range->second, end) - from;
    batch.copies.push_back({{source, from, size}, {home_, from, size}});
  }
  is_writing_ = true;
  lock.Unlock();
  absl::Status written = gpu::Run(*gpus_, *source->gpu(), batch).status();
  lock.Lock();
  is_writing_ = is_stuck_ = false;
  written_.NotifyAll();
  RDMAD_RETURN_IF_ERROR(written);

  // Each copied range still lies within one marked range, which may have grown meanwhile.
  for (const auto& [from, to] : batch.copies) {
    const auto range = only_on_gpu_.extract(FindOnlyOnGpu(to.offset_bytes));
    const uint64_t copy_end = to.offset_bytes + to.size_bytes;
    if (range.key() < to.offset_bytes) only_on_gpu_.emplace(range.key(), to.offset_bytes);
    if (copy_end < range.mapped()) only_on_gpu_.emplace(copy_end, range.mapped());
  }
  return absl::OkStatus();
}

}  // namespace rdmad::memory
