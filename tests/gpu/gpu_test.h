#pragma once

// These tests run on whichever libcuda there is: the double, or a real GPU's.

#include <memory>
#include <span>
#include <vector>

#include "common/environment.h"
#include "kernels/gpu/gpu.h"
#include "tests/support/matchers.h"

namespace rdmad::test {

using Bytes = std::vector<std::byte>;

// Memory on a GPU that starts as a copy of some bytes.
class DeviceBytes {
 public:
  DeviceBytes(Gpu& gpu, std::span<const std::byte> bytes)
      : gpu_(gpu),
        size_(bytes.size()),
        memory_(Must(gpu.context().AllocateScratch(std::max<size_t>(size_, 1),
                                                   GpuContext::Scratch::kOnDevice))) {
    EXPECT_TRUE(size_ == 0 || Succeeds(gpu.CopyBytes(data(), bytes)));
  }

  std::byte* data() const { return memory_.get(); }

  Bytes Read() const {
    Bytes bytes(size_);
    EXPECT_TRUE(size_ == 0 || Succeeds(gpu_.CopyBytes(bytes.data(), {data(), size_})));
    return bytes;
  }

 private:
  Gpu& gpu_;
  size_t size_;
  std::shared_ptr<std::byte> memory_;
};

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    const absl::StatusOr<std::shared_ptr<GpuDriver>> driver = GpuDriver::Load();
    if (!driver.ok() && GetVariable("RDMAD_TEST_REQUIRE_DEVICE").empty())
      GTEST_SKIP() << driver.status();
    gpu = Must(Gpu::Open(*Must(driver), Must(driver)->gpus().front()));
  }

  std::shared_ptr<Gpu> gpu;
};

}  // namespace rdmad::test
