// The C++ client's order with the caller's streams, against a real daemon.

#include <algorithm>
#include <future>

#include "absl/time/clock.h"
#include "common/dynamic_library.h"
#include "kernels/gpu/cuda_library.h"
#include "tests/gpu/gpu_test.h"
#include "tests/support/test_daemon.h"

namespace rdmad::test {
namespace {

constexpr int64_t kSizeBytes = 3 * kMiB;

class StreamTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped()) return;
    DynamicLibrary cuda("libcuda.so.1");
    cuda.Bind(launch_host_function_, "cuLaunchHostFunc");
    cuda.Bind(begin_capture, "cuStreamBeginCapture_v2");
    cuda.Bind(end_capture, "cuStreamEndCapture");
    ASSERT_TRUE(Succeeds(cuda.status()));
    client.emplace(daemon_.emplace().Connect());
    stream = Must(gpu->context().NewStream());
  }

  static Bytes Filled(int value) { return Bytes(kSizeBytes, static_cast<std::byte>(value)); }

  Shard ShardOf(const DeviceBytes& memory) const {
    return {.name = "w",
            .data = memory.data(),
            .shape = {kSizeBytes},
            .cuda_device = 0,
            .cuda_stream = stream.get()};
  }

  void Publish(const Shard& shard) {
    const PushHandle push = Must(client->Push("m", {shard}));
    ASSERT_TRUE(Succeeds(push.WaitCommitted()));
    EXPECT_EQ(push.host_staging(), "");
  }

  void QueueCall(GpuStream on, CUhostFn function, void* argument = nullptr) const {
    const std::shared_ptr<void> entered = gpu->context().Enter();
    ASSERT_EQ(launch_host_function_(static_cast<CUstream>(on), function, argument), CUDA_SUCCESS);
  }

  // A copy that has not even begun when this returns.
  void QueueLateCopy(const DeviceBytes& target, const DeviceBytes& source) const {
    QueueCall(stream.get(), [](void*) { absl::SleepFor(absl::Milliseconds(200)); });
    ASSERT_TRUE(
        Succeeds(gpu->context().StartCopy(target.data(), source.data(), kSizeBytes, stream.get())));
  }

 private:
  decltype(&cuLaunchHostFunc) launch_host_function_ = nullptr;
  std::optional<TestDaemon> daemon_;

 protected:
  decltype(&cuStreamBeginCapture) begin_capture = nullptr;
  decltype(&cuStreamEndCapture) end_capture = nullptr;
  std::optional<Client> client;
  std::shared_ptr<void> stream;
};

// Field case 37.
TEST_F(StreamTest, APushSeesEarlierWorkAndNoLaterWork) {  // FROZEN
  const DeviceBytes weights(*gpu, Filled(0));
  const DeviceBytes stepped(*gpu, Filled(1));
  const DeviceBytes later(*gpu, Filled(2));
  Publish(ShardOf(weights));
  QueueLateCopy(weights, stepped);
  Publish(ShardOf(weights));
  ASSERT_TRUE(Succeeds(gpu->CopyBytes(weights.data(), {later.data(), kSizeBytes})));

  Bytes pulled(kSizeBytes);
  ASSERT_TRUE(
      Succeeds(client->Pull("m", {{.name = "w", .data = pulled.data(), .shape = {kSizeBytes}}})));
  EXPECT_TRUE(pulled == Filled(1));
}

// Field case 37.
TEST_F(StreamTest, AnInstallFollowsEarlierReadsAndPrecedesLaterOnes) {  // WHOLE
  const DeviceBytes fresh(*gpu, Filled(1));
  const DeviceBytes weights(*gpu, Filled(0));
  const DeviceBytes seen(*gpu, Filled(9));
  Publish(ShardOf(fresh));
  Staged staged = Must(client->Stage("m", {ShardOf(weights)}));
  ASSERT_TRUE(Succeeds(staged.Wait()));
  QueueLateCopy(seen, weights);
  ASSERT_TRUE(Succeeds(staged.Install()));
  EXPECT_TRUE(weights.Read() == Filled(1));
  EXPECT_TRUE(seen.Read() == Filled(0));
}

TEST_F(StreamTest, NoOtherStreamIsWaitedFor) {
  const DeviceBytes trained(*gpu, Filled(1));
  const DeviceBytes served(*gpu, Filled(0));
  const auto sync = [&] {
    Publish(ShardOf(trained));
    EXPECT_TRUE(Succeeds(client->Pull("m", {ShardOf(served)})));
  };
  for (int step = 0; step < 5; ++step) sync();  // By then every segment is mapped.

  struct Gate {
    std::promise<void> open;
    bool timed_out = false;
  } gate;
  const std::shared_ptr<void> busy = Must(gpu->context().NewStream());
  QueueCall(
      busy.get(),
      [](void* argument) {
        Gate& awaited = *static_cast<Gate*>(argument);
        awaited.timed_out = awaited.open.get_future().wait_for(std::chrono::seconds(20)) !=
                            std::future_status::ready;
      },
      &gate);
  sync();
  gate.open.set_value();
  ASSERT_TRUE(Succeeds(gpu->context().Wait(busy.get())));
  EXPECT_FALSE(gate.timed_out);
}

TEST_F(StreamTest, AStreamThatIsRecordingAGraphIsRefused) {  // WHOLE
  const DeviceBytes trained(*gpu, Filled(1));
  const DeviceBytes served(*gpu, Filled(0));
  Publish(ShardOf(trained));
  Staged staged = Must(client->Stage("m", {ShardOf(served)}));
  ASSERT_TRUE(Succeeds(staged.Wait()));

  const std::shared_ptr<void> entered = gpu->context().Enter();
  auto* recording = static_cast<CUstream>(stream.get());
  ASSERT_EQ(begin_capture(recording, CU_STREAM_CAPTURE_MODE_RELAXED), CUDA_SUCCESS);
  EXPECT_TRUE(Fails(staged.Install(), Code::kFailedPrecondition, {"'w'", "CUDA graph"}));
  CUgraph graph = nullptr;
  ASSERT_EQ(end_capture(recording, &graph), CUDA_SUCCESS);
  EXPECT_TRUE(served.Read() == Filled(0));
  EXPECT_TRUE(Succeeds(staged.Install()));
  EXPECT_TRUE(served.Read() == Filled(1));
}

TEST_F(StreamTest, WrongDevicesAndAddressesAreErrors) {
  const DeviceBytes weights(*gpu, Filled(1));
  Shard shard = ShardOf(weights);
  shard.cuda_device = 99;
  EXPECT_TRUE(Fails(client->Push("m", {shard}), Code::kInvalidArgument, {"no CUDA device 99"}));
  Bytes on_host = Filled(1);
  shard = ShardOf(weights);
  shard.data = on_host.data();
  EXPECT_TRUE(Fails(client->Push("m", {shard}), Code::kInvalidArgument,
                    {"'w'", "no memory at its address"}));
  Publish(ShardOf(weights));
}

}  // namespace
}  // namespace rdmad::test
