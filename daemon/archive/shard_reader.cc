#include "daemon/archive/shard_reader.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "kernels/checksum.h"

namespace rdmad::archive {
namespace {

// How much is read at once: little enough to stay in the CPU cache until it is checked and copied.
constexpr uint64_t kWindowBlocks = 8;
constexpr uint64_t kWindowBytes = kWindowBlocks * kBlockBytes;

// The runs of bytes that a box takes up within a dense shard, in order.
class Runs {
 public:
  Runs(const StoredShard& shard, const Box& wanted) : bits_(DTypeBits(shard.dtype)) {
    const Dims strides = DenseStrides(shard.box.extent);
    bool contiguous = true;
    for (size_t d = wanted.dimensions(); d-- > 0;) {
      first_element_ += (wanted.offset[d] - shard.box.offset[d]) * strides[d];
      if (contiguous) {
        run_elements_ *= wanted.extent[d];
        contiguous = wanted.extent[d] == shard.box.extent[d];
      } else {
        axes_.push_back({wanted.extent[d], strides[d]});
        count_ *= static_cast<uint64_t>(wanted.extent[d]);
      }
    }
  }

  bool CutThroughBytes() const {
    const auto is_ragged = [this](int64_t elements) { return elements * bits_ % 8 != 0; };
    return is_ragged(first_element_) || is_ragged(run_elements_) ||
           std::ranges::any_of(axes_,
                               [&](const Axis& a) { return a.count > 1 && is_ragged(a.stride); });
  }

  uint64_t count() const { return count_; }
  uint64_t size_bytes() const { return static_cast<uint64_t>(run_elements_ * bits_ / 8); }

  uint64_t StartOf(uint64_t run) const {
    int64_t element = first_element_;
    auto rest = static_cast<int64_t>(run);
    for (const Axis& axis : axes_) {
      element += rest % axis.count * axis.stride;
      rest /= axis.count;
    }
    return static_cast<uint64_t>(element * bits_ / 8);
  }

 private:
  struct Axis {
    int64_t count;
    int64_t stride;
  };

  const int64_t bits_;
  int64_t first_element_ = 0;
  int64_t run_elements_ = 1;
  uint64_t count_ = 1;
  absl::InlinedVector<Axis, 2> axes_;  // Innermost first.
};

class BoxReader {
 public:
  BoxReader(const StoredShard& shard, const Runs& runs)
      : shard_(shard), runs_(runs), shard_bytes_(ByteCount(shard.dtype, shard.box)) {}

  absl::Status ReadRun(uint64_t run, std::byte* target) {
    const uint64_t start = runs_.StartOf(run);
    const uint64_t end = start + runs_.size_bytes();
    for (uint64_t at = start; at < end;) {
      std::byte* to = target + (at - start);
      if (at < window_end_) {
        const uint64_t size = std::min(end, window_end_) - at;
        std::memcpy(to, window_.get() + (at - window_start_), size);
        at += size;
      } else if (const uint64_t whole = WholeBlockBytes(at, end); whole > 0) {
        RDMAD_RETURN_IF_ERROR(ReadBlocks(at, {to, whole}));  // Straight to their place.
        at += whole;
      } else {
        RDMAD_RETURN_IF_ERROR(FillWindow(at, run));
      }
    }
    return absl::OkStatus();
  }

 private:
  uint64_t WholeBlockBytes(uint64_t at, uint64_t end) const {
    if (at % kBlockBytes != 0) return 0;
    const uint64_t last = end == shard_bytes_ ? end : end / kBlockBytes * kBlockBytes;
    return std::min(last - at, kWindowBytes);
  }

  // Reads the block that holds `at` into the window. For short runs, also reads the following
  // blocks, for as long as each holds part of a run.
  absl::Status FillWindow(uint64_t at, uint64_t run) {
    window_start_ = at / kBlockBytes * kBlockBytes;
    uint64_t end = window_start_ + kBlockBytes;
    const uint64_t limit = runs_.size_bytes() < kBlockBytes ? window_start_ + kWindowBytes : end;
    for (; run < runs_.count() && end < limit; ++run) {
      const uint64_t start = runs_.StartOf(run);
      if (start >= end + kBlockBytes) break;
      end = std::max(end, RoundUp(start + runs_.size_bytes(), kBlockBytes));
    }
    window_end_ = std::min({end, limit, shard_bytes_});
    if (window_ == nullptr) {
      window_ = std::make_unique_for_overwrite<std::byte[]>(std::min(kWindowBytes, shard_bytes_));
    }
    return ReadBlocks(window_start_, {window_.get(), window_end_ - window_start_});
  }

  absl::Status ReadBlocks(uint64_t start, std::span<std::byte> into) const {
    RDMAD_RETURN_IF_ERROR(shard_.file->ReadAt(shard_.offset_bytes + start, into));
    for (uint64_t at = 0; at < into.size(); at += kBlockBytes) {
      const auto block = into.subspan(at, std::min(kBlockBytes, into.size() - at));
      if (Checksum(block) == shard_.checksums[(start + at) / kBlockBytes]) continue;
      return Damaged(shard_.file->path(),
                     absl::StrCat("the block at byte ", shard_.offset_bytes + start + at,
                                  " fails its checksum"));
    }
    return absl::OkStatus();
  }

  const StoredShard& shard_;
  const Runs& runs_;
  const uint64_t shard_bytes_;
  std::unique_ptr<std::byte[]> window_;
  uint64_t window_start_ = 0;
  uint64_t window_end_ = 0;
};

}  // namespace

absl::Status ReadBox(const StoredShard& shard, const Box& wanted, std::byte* target) {
  if (shard.checksums.size() != CeilDiv(ByteCount(shard.dtype, shard.box), kBlockBytes)) {
    return Damaged(shard.file->path(), "its record has too few or too many checksums");
  }
  const Runs runs(shard, wanted);
  if (runs.CutThroughBytes()) return InvalidArgument("%s cuts through bytes", wanted.ToString());
  BoxReader reader(shard, runs);
  for (uint64_t run = 0; run < runs.count(); ++run) {
    RDMAD_RETURN_IF_ERROR(reader.ReadRun(run, target + (run * runs.size_bytes())));
  }
  return absl::OkStatus();
}

}  // namespace rdmad::archive
