// The GPU's FP8 weights and scales equal the CPU's, bit for bit.

#include "tests/gpu/gpu_test.h"
#include "tests/support/fp8_case.h"

namespace rdmad::test {
namespace {

class Fp8KernelTest : public GpuTest {
 protected:
  // In one call. Returns each one's largest magnitude.
  std::vector<uint32_t> ExpectSame(std::vector<Fp8Case>& matrices, float scale = 0) {
    std::vector<DeviceBytes> outputs;
    std::vector<DeviceBytes> sources;
    std::vector<Fp8Op> on_gpu;
    std::vector<Fp8Op> on_cpu;
    for (Fp8Case& matrix : matrices) {
      on_gpu.push_back(matrix.Plan(sources.emplace_back(*gpu, matrix.source.bytes).data(),
                                   outputs.emplace_back(*gpu, matrix.output).data(), scale));
      on_cpu.push_back(matrix.Plan(matrix.source.bytes.data(), matrix.output.data(), scale));
    }
    std::vector<uint32_t> largest = Must(gpu->Quantise(on_gpu));
    EXPECT_EQ(largest, RunFp8(on_cpu, threads));
    for (size_t i = 0; i < matrices.size(); ++i) {
      EXPECT_TRUE(largest[i] >= F32Bits::kInfinity || outputs[i].Read() == matrices[i].output) << i;
    }
    return largest;
  }

  std::vector<Fp8Case> RandomMatrices(size_t count) {
    std::vector<Fp8Case> matrices;
    matrices.reserve(count);
    while (matrices.size() < count) matrices.push_back(Fp8Case::Random(dice));
    return matrices;
  }

  Dice dice{1};
  ThreadPool threads{"test", 1};
};

TEST_F(Fp8KernelTest, BlockScalesOfStridedAndRaggedMatrices) {
  std::vector<Fp8Case> matrices = RandomMatrices(100);
  ExpectSame(matrices);
}

TEST_F(Fp8KernelTest, OneScaleForAllBlocks) {
  std::vector<Fp8Case> matrices = RandomMatrices(30);
  ExpectSame(matrices, 41.3F);
}

TEST_F(Fp8KernelTest, GivenScalesAndEachBlocksMaximum) {
  for (Fp8Case& matrix : RandomMatrices(30)) {
    const DeviceBytes source(*gpu, matrix.source.bytes);
    const DeviceBytes output(*gpu, matrix.output);
    std::array ops = {matrix.Plan(source.data(), output.data()),
                      matrix.Plan(matrix.source.bytes.data(), matrix.output.data())};
    const int64_t stride = ops[0].BlockColumns() + 1;
    std::vector<float> scales(ops[0].BlockRows() * stride);
    for (float& scale : scales) scale = static_cast<float>(dice.Between(41, 4000));
    std::array maxima = {std::vector<uint32_t>(scales.size()),
                         std::vector<uint32_t>(scales.size())};
    for (size_t i = 0; i < ops.size(); ++i) {
      ops[i].scales = nullptr;
      ops[i].given_scales = scales.data();
      ops[i].maxima = maxima[i].data();
      ops[i].blocks_stride = stride;
    }
    EXPECT_EQ(Must(gpu->Quantise({ops[0]})), RunFp8({ops[1]}, threads));
    EXPECT_EQ(maxima[0], maxima[1]);
    EXPECT_TRUE(output.Read() == matrix.output);
  }
}

TEST_F(Fp8KernelTest, MoreGivenScalesThanOneTableHolds) {
  const Box box = Box::Whole({30'000, 1, 1});
  std::vector<float> scales(box.Elements());
  for (float& scale : scales) scale = static_cast<float>(dice.Between(1, 100));
  const std::vector<float> values(scales.size(), 100);
  const auto bytes = std::as_bytes(std::span(values));
  const DeviceBytes source(*gpu, Bytes(bytes.begin(), bytes.end()));
  Bytes expected(scales.size());
  const DeviceBytes output(*gpu, expected);
  std::vector<Fp8Op> ops = ListMatrices(DType::kF32, {source.data(), box});
  for (size_t i = 0; i < ops.size(); ++i) {
    ops[i].target = output.data() + i;
    ops[i].given_scales = &scales[i];
    expected[i] =
        static_cast<std::byte>(ToScaledE4M3(std::bit_cast<uint32_t>(values[i]), scales[i]));
  }
  Must(gpu->Quantise(ops));
  EXPECT_TRUE(output.Read() == expected);
}

TEST_F(Fp8KernelTest, ZerosAndDenormalsGetTheLeastScale) {
  std::vector<Fp8Case> matrices;
  Fp8Case& matrix = matrices.emplace_back(dice, DType::kF32, Dims{130, 128});
  ForEachIndex(matrix.source.box, [&](const Dims& at) {
    const uint32_t bits = at[0] < 128 ? dice.engine()() & 0x807f'ffffU : 0;
    std::memcpy(matrix.Find(at), &bits, sizeof(bits));
  });
  ExpectSame(matrices);
  std::array<float, 2> scales = {};
  std::memcpy(scales.data(), &matrix.output[matrix.scales_at], sizeof(scales));
  EXPECT_EQ(scales, (std::array{1e-12F / 448, 1e-12F / 448}));
}

TEST_F(Fp8KernelTest, OneValueThatIsNotFiniteIsFound) {
  std::vector<Fp8Case> matrices;
  for (const uint16_t bits : {0xfc00, 0x7c01}) {
    std::memcpy(matrices.emplace_back(dice, DType::kF16, Dims{200, 150}).Find({199, 149}), &bits,
                2);
  }
  const std::vector<uint32_t> largest = ExpectSame(matrices);
  EXPECT_EQ(largest[0], F32Bits::kInfinity);
  EXPECT_GT(largest[1], F32Bits::kInfinity);
}

TEST_F(Fp8KernelTest, MoreMatricesThanOneTableHoldsAreMeasured) {
  const Box box = Box::Whole({30'000, 2, 3});
  const Bytes bytes = dice.Bytes(ByteCount(DType::kBF16, box));
  const DeviceBytes source(*gpu, bytes);
  auto* on_host = const_cast<std::byte*>(bytes.data());
  EXPECT_TRUE(Must(gpu->Quantise(ListMatrices(DType::kBF16, {source.data(), box}))) ==
              RunFp8(ListMatrices(DType::kBF16, {on_host, box}), threads));
}

}  // namespace
}  // namespace rdmad::test
