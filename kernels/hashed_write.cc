#include "kernels/hashed_write.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/container/inlined_vector.h"
#include "common/units.h"
#include "kernels/checksum.h"
#include "kernels/delta.h"
#include "kernels/stream_rows.h"
#include "kernels/xxh3.h"

namespace rdmad {
namespace {

static_assert(kChecksumPaddingBytes == kXxh3RoundBytes);

// Bytes that are cast, gathered or patched pass through a buffer of this size, which stays in the
// L1 cache. It is also how far ahead a source is prefetched.
constexpr size_t kWindowBytes = 4 * kKiB;
using Window = std::array<std::byte, kWindowBytes>;

uintptr_t Beyond(const std::byte* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) + static_cast<uintptr_t>(bytes);
}

// Fills a range from start to end, and takes its checksum.
class HashingWriter {
 public:
  explicit HashingWriter(std::span<std::byte> target) : target_(target) {}

  const std::byte* position() const { return target_.data() + written_ + held_; }

  // `next` is an address to prefetch: where the following bytes will most likely come from.
  void Append(std::span<const std::byte> bytes, uintptr_t next) {
    if (held_ > 0) {
      bytes = Hold(bytes);
      if (held_ < round_.size()) return;
      held_ = 0;
      WriteRounds(round_, next);
    }
    Hold(WriteRounds(bytes, next));
  }

  void AppendZerosUpTo(const std::byte* end) {
    static constexpr std::array<std::byte, kShardAlignmentBytes> kZeros = {};
    while (position() < end) {
      Append(std::span(kZeros).first(std::min<size_t>(kZeros.size(), end - position())), 0);
    }
  }

  // Returns the checksum. Call it once the whole target has been appended.
  uint64_t Finish() {
    if (held_ > 0) {
      std::memcpy(&target_[written_], round_.data(), held_);
      std::ranges::fill(std::span(round_).subspan(held_), std::byte{0});
      alignas(64) Round beyond_the_end;
      Advance(round_, beyond_the_end.data(), 0);
    }
    FinishStreaming();
    return CombineBlockHashes(hashes_, target_.size());
  }

 private:
  using Round = std::array<std::byte, kXxh3RoundBytes>;

  // Hold and WriteRounds return the bytes that they did not take.
  std::span<const std::byte> Hold(std::span<const std::byte> bytes) {
    const size_t size = std::min(bytes.size(), round_.size() - held_);
    std::copy_n(bytes.begin(), size, round_.begin() + held_);
    held_ += size;
    return bytes.subspan(size);
  }
  std::span<const std::byte> WriteRounds(std::span<const std::byte> bytes, uintptr_t next) {
    while (bytes.size() >= kXxh3RoundBytes) {
      const size_t size = std::min(bytes.size() - (bytes.size() % kXxh3RoundBytes),
                                   kChecksumBlockBytes - (written_ % kChecksumBlockBytes));
      Advance(bytes.first(size), &target_[written_], next);
      bytes = bytes.subspan(size);
      written_ += size;
      next += size;
    }
    return bytes;
  }

  // Hashes and writes `rounds`, which must lie within one checksum block.
  void Advance(std::span<const std::byte> rounds, std::byte* target, uintptr_t next) {
    if (written_ % kChecksumBlockBytes == 0) {
      pass_.rounds_done = 0;
      pass_.rounds =
          CeilDiv(std::min(kChecksumBlockBytes, target_.size() - written_), kXxh3RoundBytes);
    }
    pass_.target = target;
    xxh3_.advance(pass_, rounds.data(), rounds.size() / kXxh3RoundBytes, next);
    if (pass_.rounds_done == pass_.rounds) hashes_.push_back(pass_.hash);
  }

  Xxh3Pass pass_ = {};
  const Xxh3Build& xxh3_ = FastestXxh3();
  const std::span<std::byte> target_;
  size_t written_ = 0;  // Bytes written so far, in whole rounds.
  size_t held_ = 0;     // Bytes after those, waiting in `round_`.
  Round round_ = {};
  absl::InlinedVector<uint64_t, kPartBlockBytes / kChecksumBlockBytes> hashes_;
};

// Appends what the op writes from `begin` up to `end`.
void AppendCopy(const CopyOp& op, uint64_t begin, uint64_t end, HashingWriter& writer) {
  if (op.cast || op.run_bytes < kXxh3RoundBytes) {
    for (alignas(64) Window window; begin < end; begin += window.size()) {
      const auto bytes = std::span(window).first(std::min(window.size(), end - begin));
      CopyWindow(op, begin, bytes);
      writer.Append(bytes, Beyond(window.data(), 0));
    }
    return;
  }
  VisitRows(op, begin, end, [&](const Rows& rows) {
    const bool is_long = rows.count == 1 || rows.size_bytes > 2 * kWindowBytes;
    const int64_t ahead = is_long ? int64_t{kWindowBytes} : rows.source_stride_bytes;
    for (int64_t i = 0; i < rows.count; ++i) {
      const std::byte* row = rows.source + (i * rows.source_stride_bytes);
      writer.Append({row, rows.size_bytes}, Beyond(row, ahead));
    }
  });
}

uint64_t WriteBlock(absl::Span<const CopyOp> ops, std::span<std::byte> block) {
  const std::byte* const end = block.data() + block.size();
  HashingWriter writer(block);
  const auto* op = std::ranges::partition_point(ops, [&](const CopyOp& earlier) {
    return earlier.target + earlier.TotalBytes() <= block.data();
  });
  for (; op != ops.end() && op->target < end; ++op) {
    writer.AppendZerosUpTo(op->target);
    AppendCopy(*op, writer.position() - op->target,
               std::min<uint64_t>(op->TotalBytes(), end - op->target), writer);
  }
  writer.AppendZerosUpTo(end);
  return writer.Finish();
}

}  // namespace

std::vector<uint64_t> CopyAndChecksum(absl::Span<const CopyOp> ops,
                                      absl::Span<const std::span<std::byte>> blocks,
                                      ThreadPool& pool) {
  std::vector<uint64_t> checksums(blocks.size());
  pool.ParallelFor(blocks.size(), [&](size_t i) { checksums[i] = WriteBlock(ops, blocks[i]); });
  return checksums;
}

std::optional<uint64_t> RebuildAndChecksum(std::span<const std::byte> base,
                                           std::span<const std::byte> delta,
                                           std::span<std::byte> target) {
  if (reinterpret_cast<uintptr_t>(target.data()) % kShardAlignmentBytes != 0) {
    std::ranges::copy(base, target.begin());
    return ApplyDelta(delta, target) ? std::optional(Checksum(target)) : std::nullopt;
  }
  DeltaReader reader(delta);
  HashingWriter writer(target);
  for (alignas(64) Window window; !base.empty() && !reader.finished();) {
    const auto bytes = std::span(window).first(std::min(window.size(), base.size()));
    std::memcpy(bytes.data(), base.data(), bytes.size());
    base = base.subspan(bytes.size());
    reader.Patch(bytes);
    writer.Append(bytes, Beyond(base.data(), 0));
  }
  writer.Append(base, Beyond(base.data(), kWindowBytes));
  const uint64_t checksum = writer.Finish();
  return reader.finished() ? std::optional(checksum) : std::nullopt;
}

}  // namespace rdmad
