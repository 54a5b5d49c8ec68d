// The GPU's copies, casts and checksums equal the CPU's, bit for bit.

#include <array>
#include <cstring>

#include "kernels/checksum.h"
#include "tests/gpu/gpu_test.h"
#include "tests/support/strided_buffer.h"

namespace rdmad::test {
namespace {

constexpr auto kCastable = std::to_array({DType::kF32, DType::kBF16, DType::kF16});

// Many random copies, whose sources lie end to end in one buffer, and their targets in another.
class Batch {
 public:
  void AddRandom(Dice& dice, bool dense_target) {
    Cast cast = {dice.AnyDType()};
    cast.to = cast.from;
    if (dice.OneIn(3)) cast = {kCastable.at(dice.Between(0, 2)), kCastable.at(dice.Between(0, 2))};
    Dims shape = dice.Shape(cast.from);
    // Long rows of whole chunks take the kernel's fast path, and some span several blocks.
    if (!shape.empty() && dice.OneIn(3)) shape.back() *= dice.OneIn(40) ? 1024 : 64;
    const Box whole = Box::Whole(shape);
    const Box box = dice.OneIn(2) ? whole : dice.BoxIn(cast.from, whole);
    const StridedBuffer source(dice, cast.from, whole);
    if (dense_target) {
      Bytes target = dice.Bytes(ByteCount(cast.to, box));
      Add(Must(PlanCopy(cast, box, source.view(), {target.data(), box})), source.bytes, target);
    } else {
      const StridedBuffer target(dice, cast.to, whole);
      Add(Must(PlanCopy(cast, box, source.view(), target.view())), source.bytes, target.bytes);
    }
  }

  void Add(const CopyOp& op, const Bytes& source, const Bytes& target) {
    const bool empty = op.TotalBytes() == 0;
    items_.push_back({op, sources.size() + (empty ? 0 : op.source - source.data()),
                      targets.size() + (empty ? 0 : op.target - target.data())});
    Append(sources, source);
    Append(targets, target);
  }

  std::vector<CopyOp> At(const std::byte* source, std::byte* target) const {
    std::vector<CopyOp> ops;
    for (const Item& item : items_) {
      ops.push_back(item.op);
      ops.back().source = source + item.source;
      ops.back().target = target + item.target;
    }
    return ops;
  }

  Bytes RunOnCpu(bool pad) const {
    Bytes result = targets;
    for (const CopyOp& op : At(sources.data(), result.data())) {
      if (pad) std::memset(op.target, 0, RoundUp(op.TotalBytes(), kShardAlignmentBytes));
      RunCopy(op);
    }
    return result;
  }

  Bytes sources;
  Bytes targets;

 private:
  struct Item {
    CopyOp op;
    size_t source;
    size_t target;
  };

  static void Append(Bytes& all, const Bytes& more) {
    all.insert(all.end(), more.begin(), more.end());
    all.resize(RoundUp(all.size() + 1, kShardAlignmentBytes), std::byte{0xEE});
  }

  std::vector<Item> items_;
};

Batch RandomBatch(uint64_t seed, int count, bool dense_targets) {
  Dice dice(seed);
  Batch batch;
  for (int i = 0; i < count; ++i) batch.AddRandom(dice, dense_targets);
  return batch;
}

class KernelTest : public GpuTest {
 protected:
  // Of each target. Given a `block_bytes`, first also of all the targets' memory, in such blocks.
  void ExpectSameSnapshot(const Batch& batch, size_t block_bytes = 0) {
    const DeviceBytes source(*gpu, batch.sources);
    const DeviceBytes target(*gpu, batch.targets);
    const std::vector<CopyOp> ops = batch.At(source.data(), target.data());
    const Bytes expected = batch.RunOnCpu(/*pad=*/true);
    std::vector<std::span<const std::byte>> ranges;
    for (size_t at = 0; block_bytes > 0 && at < expected.size(); at += block_bytes) {
      ranges.emplace_back(target.data() + at, std::min(block_bytes, expected.size() - at));
    }
    for (const CopyOp& op : ops) ranges.emplace_back(op.target, op.TotalBytes());

    const std::vector<uint64_t> checksums = Must(gpu->Snapshot(ops, ranges));
    EXPECT_TRUE(target.Read() == expected);
    std::vector<uint64_t> on_cpu;
    on_cpu.reserve(ranges.size());
    for (const std::span<const std::byte> range : ranges) {
      on_cpu.push_back(
          Checksum(std::span(expected).subspan(range.data() - target.data(), range.size())));
    }
    EXPECT_TRUE(checksums == on_cpu);
  }

  ThreadPool threads{"test", 1};
};

TEST_F(KernelTest, ASnapshotOfThousandsOfStridedShards) {  // CHECKED
  ExpectSameSnapshot(RandomBatch(1, 4000, /*dense_targets=*/true));
}

TEST_F(KernelTest, ASnapshotHashesBlocksThatCutAcrossItsShards) {  // CHECKED
  Batch batch = RandomBatch(7, 300, /*dense_targets=*/true);
  Dice dice(8);
  for (const DType from : {DType::kBF16, DType::kF32}) {
    for (const Dims& shape : {Dims{100'003}, Dims{32'768}, Dims{300, 1001}, Dims{100, 2048}}) {
      const StridedBuffer source(dice, from, Box::Whole(shape));
      Bytes target(ByteCount(DType::kBF16, source.box));
      batch.Add(Must(PlanCopy(Cast{from, DType::kBF16}, source.box, source.view(),
                              {target.data(), source.box})),
                source.bytes, target);
    }
  }
  for (const size_t block_bytes :
       {kPartBlockBytes, 128 * kKiB, uint64_t{150'000}, uint64_t{150'001}}) {
    SCOPED_TRACE(block_bytes);
    ExpectSameSnapshot(batch, block_bytes);
  }
}

TEST_F(KernelTest, ASnapshotReadsBackOnlyTheBlocksWhereShardsMeet) {
  Bytes part(10 * kPartBlockBytes);
  std::vector<CopyOp> ops;
  for (size_t at = 0; at < part.size(); at += ops.back().run_bytes) {
    const size_t size_bytes = ops.size() % 2 == 0 ? 2000 : 3 * kMiB;
    ops.push_back({.target = &part[at], .run_bytes = std::min(size_bytes, part.size() - at)});
  }
  std::vector<std::span<const std::byte>> blocks;
  for (size_t at = 0; at < part.size(); at += kPartBlockBytes) {
    blocks.emplace_back(&part[at], kPartBlockBytes);
  }
  const gpu::SnapshotPlan plan(ops, blocks);
  EXPECT_EQ(plan.read_back().size(), ops.size() / 2);
  for (const CopyOp& op : plan.read_back()) EXPECT_EQ(op.TotalBytes(), kChecksumBlockBytes);
}

TEST_F(KernelTest, AnInstallWritesItsTargetsAndNothingElse) {
  const Batch batch = RandomBatch(2, 4000, /*dense_targets=*/false);
  const DeviceBytes source(*gpu, batch.sources);
  const DeviceBytes target(*gpu, batch.targets);
  ASSERT_TRUE(Succeeds(gpu->Copy(batch.At(source.data(), target.data()))));
  EXPECT_TRUE(target.Read() == batch.RunOnCpu(/*pad=*/false));
}

TEST_F(KernelTest, EveryHalfAndEveryRoundingCaseCastsAlike) {
  Bytes patterns;  // Each upper half of an fp32, above the lower halves on which rounding turns.
  for (uint32_t upper = 0; upper <= UINT16_MAX; ++upper) {
    for (const uint32_t lower : {0x0000, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001}) {
      const auto bytes = std::bit_cast<std::array<std::byte, 4>>((upper << 16U) | lower);
      patterns.insert(patterns.end(), bytes.begin(), bytes.end());
    }
  }
  Batch batch;
  for (const DType from : kCastable) {
    for (const DType to : kCastable) {
      const Box box = Box::Whole({std::ssize(patterns) * 8 / DTypeBits(from)});
      Bytes target(ByteCount(to, box));
      batch.Add(Must(PlanCopy(Cast{from, to}, box, {patterns.data(), box}, {target.data(), box})),
                patterns, target);
    }
  }
  ExpectSameSnapshot(batch);
}

TEST_F(KernelTest, ChecksumsAgreeAtEveryEdgeAndAlignment) {  // CHECKED
  const Bytes bytes = Dice(3).Bytes(kMiB);
  const DeviceBytes device(*gpu, bytes);
  std::vector<std::span<const std::byte>> ranges;
  std::vector<uint64_t> expected;
  for (const size_t edge : {2, 16, 64, 240, 512, 1024, 2048, 65'536, 66'560, 131'072}) {
    for (size_t size = edge - 2; size <= edge + 2; ++size) {
      for (const size_t offset : {0, 1, 2, 4, 8, 16}) {
        ranges.emplace_back(device.data() + offset, size);
        expected.push_back(Checksum(std::span(bytes).subspan(offset, size)));
      }
    }
  }
  EXPECT_EQ(Must(gpu->Checksum(ranges)), expected);
}

TEST_F(KernelTest, MoreShardsThanOneTableHolds) {
  Dice dice(4);
  Batch batch;
  for (int i = 0; i < 60'000; ++i) {
    const Bytes source = dice.Bytes(dice.Between(0, 40));
    Bytes target(source.size());
    batch.Add({source.data(), target.data(), source.size()}, source, target);
  }
  ExpectSameSnapshot(batch);
}

TEST_F(KernelTest, OrdinaryHostMemoryGoesThroughTheBuffers) {
  Batch batch = RandomBatch(5, 1000, /*dense_targets=*/false);
  Dice dice(6);
  // Larger than a buffer: as a whole, and as single rows.
  for (const Dims& shape : {Dims{5'000'001}, Dims{3000, 1001}, Dims{2, 2'500'000}}) {
    const StridedBuffer source(dice, DType::kF32, Box::Whole(shape));
    const StridedBuffer target(dice, DType::kBF16, source.box);
    batch.Add(
        Must(PlanCopy(Cast{DType::kF32, DType::kBF16}, source.box, source.view(), target.view())),
        source.bytes, target.bytes);
  }
  const Bytes expected = batch.RunOnCpu(/*pad=*/false);

  const DeviceBytes target(*gpu, batch.targets);
  ASSERT_TRUE(Succeeds(gpu->Upload(batch.At(batch.sources.data(), target.data()), threads)));
  EXPECT_TRUE(target.Read() == expected);

  const DeviceBytes source(*gpu, batch.sources);
  Bytes on_host = batch.targets;
  ASSERT_TRUE(Succeeds(gpu->Download(batch.At(source.data(), on_host.data()), threads)));
  EXPECT_TRUE(on_host == expected);
}

}  // namespace
}  // namespace rdmad::test
