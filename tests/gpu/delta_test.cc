// The GPU's deltas equal the CPU's, bit for bit.

#include "kernels/delta.h"

#include <algorithm>
#include <random>

#include "tests/gpu/gpu_test.h"

namespace rdmad::test {
namespace {

class DeltaKernelTest : public GpuTest {
 protected:
  Bytes Noise(size_t size) {
    Bytes bytes(size);
    std::ranges::generate(bytes, [this] { return static_cast<std::byte>(random()); });
    return bytes;
  }

  // Both sides start `shift` bytes into their memory.
  std::optional<Bytes> Encode(const Bytes& base, const Bytes& changed, size_t room_bytes,
                              size_t shift = 0) {
    const auto shifted = [shift](Bytes bytes) {
      bytes.insert(bytes.begin(), shift, std::byte{1});
      return bytes;
    };
    const DeviceBytes before(*gpu, shifted(base));
    const DeviceBytes after(*gpu, shifted(changed));
    const DeviceBytes room(*gpu, Bytes(room_bytes));
    const gpu::EncodeOp op = {
        before.data() + shift, {after.data() + shift, base.size()}, {room.data(), room_bytes}};
    const uint64_t size = Must(gpu->Run({.encodings = {op}})).delta_bytes.at(0);
    if (size > room_bytes) return std::nullopt;
    Bytes delta = room.Read();
    delta.resize(size);
    return delta;
  }

  Bytes Patch(const Bytes& base, const Bytes& delta) {
    const DeviceBytes piece(*gpu, base);
    const DeviceBytes records(*gpu, delta);
    const gpu::PatchOp op = {{records.data(), delta.size()}, {piece.data(), base.size()}};
    EXPECT_TRUE(Succeeds(gpu->Run({.patches = {op}})));
    return piece.Read();
  }

  void ExpectSame(const Bytes& base, const Bytes& changed, size_t shift = 0) {
    Bytes room((2 * base.size()) + 8);
    const std::span<std::byte> expected = EncodeDelta(base, changed, room).value();
    const Bytes delta(expected.begin(), expected.end());
    EXPECT_TRUE(Encode(base, changed, delta.size(), shift) == delta) << base.size() << " bytes";
    EXPECT_TRUE(delta.empty() || !Encode(base, changed, delta.size() - 1, shift));
    EXPECT_TRUE(Patch(base, delta) == changed) << base.size() << " bytes";
  }

  std::mt19937_64 random{1};  // NOLINT(cert-msc51-cpp, bugprone-random-generator-seed)
};

TEST_F(DeltaKernelTest, AnySizeAlignmentAndDensity) {
  for (const size_t size : {1, 2, 3, 127, 513, 16'384, 16'387, 100'001, 2'097'152}) {
    for (const unsigned one_in : {1, 50, 600, 200'000}) {
      const Bytes base = Noise(size);
      Bytes changed = base;
      for (std::byte& byte : changed) {
        if (random() % one_in == 0) byte ^= static_cast<std::byte>(1U << (random() % 8));
      }
      changed.back() ^= static_cast<std::byte>(random() % 2);
      ExpectSame(base, changed, size > kMiB ? 0 : random() % 4);
    }
  }
}

// A thread must then look far back to learn whether its share starts with a record.
TEST_F(DeltaKernelTest, LiteralsThatLookLikeRecords) {
  for (const size_t size : {510, 512, 1026, 30'002}) {
    Bytes changed(size, std::byte{0x80});
    ExpectSame(Bytes(size), changed);
    changed[1] = std::byte{0};
    changed[0] = std::byte{1};
    ExpectSame(Bytes(size), changed);
  }
}

TEST_F(DeltaKernelTest, NoDeltaWritesOutsideItsPiece) {
  for (const size_t size : {1, 2, 999, 4096}) {
    const Bytes around = Noise(size + 64);
    const DeviceBytes memory(*gpu, around);
    const DeviceBytes rubbish(*gpu, Noise(5001));
    const gpu::PatchOp op = {{rubbish.data(), 5001}, {memory.data() + 32, size}};
    ASSERT_TRUE(Succeeds(gpu->Run({.patches = {op}})));
    Bytes after = memory.Read();
    std::copy_n(around.begin() + 32, size, after.begin() + 32);
    EXPECT_TRUE(after == around);
  }
}

}  // namespace
}  // namespace rdmad::test
