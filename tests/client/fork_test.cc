// The public C++ API in a process that was forked after its parent connected.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <optional>

#include "absl/functional/function_ref.h"
#include "client/process/fork_safety.h"
#include "client/tensors/place.h"
#include "tests/support/test_daemon.h"

namespace rdmad::test {
namespace {

// Runs `body` in a child, and says whether its expectations held there.
bool PassesInChild(absl::FunctionRef<void()> body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    body();
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

Shard ScalarAt(int32_t& value) { return {.name = "w", .dtype = DType::kI32, .data = &value}; }

TEST(ForkTest, AChildHasAProcessIdOfItsOwn) {
  const uint64_t parent = process::ProcessId();
  EXPECT_NE(parent, 0);
  EXPECT_TRUE(PassesInChild([&] { EXPECT_NE(process::ProcessId(), parent); }));
  EXPECT_EQ(process::ProcessId(), parent);
}

TEST(ForkTest, AChildUsesItsOwnClientAndNotItsParents) {  // ALONE
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "TSan cannot follow a child of a process with threads that starts its own";
#endif
  const TestDaemon daemon;
  Client client = daemon.Connect();
  int32_t value = 7;
  int32_t pulled = 0;
  const PushHandle push = Must(client.Push("m", {ScalarAt(value)}, {.version = 1}));
  std::optional<Staged> staged = Must(client.Stage("m", {ScalarAt(pulled)}));
  ASSERT_TRUE(Succeeds(staged->Wait()));

  EXPECT_TRUE(PassesInChild([&] {
    Client own = daemon.Connect();
    for (const absl::Status& refusal :
         {client.ListVersions("m").status(), push.WaitCommitted(), staged->Install().status()}) {
      EXPECT_TRUE(Fails(refusal, Code::kFailedPrecondition, {"forked", "connect again"}));
    }
    staged.reset();
    EXPECT_TRUE(Succeeds(own.Pull("m", {ScalarAt(pulled)})));
    value = pulled + 1;
    EXPECT_TRUE(Succeeds(own.Push("m", {ScalarAt(value)}, {.version = 2})));
  }));

  EXPECT_TRUE(Succeeds(staged->Install()));
  EXPECT_EQ(pulled, 7);
  EXPECT_TRUE(Succeeds(client.Pull("m", {ScalarAt(pulled)}, {.version = 2})));
  EXPECT_EQ(pulled, 8);
}

TEST(ForkTest, AChildIsToldThatCudaDoesNotSurvive) {
  tensors::OpenGpu(0).IgnoreError();  // Trying is enough, so this needs no GPU.
  EXPECT_TRUE(PassesInChild([] {
    EXPECT_TRUE(Fails(tensors::OpenGpu(0), Code::kFailedPrecondition, {"CUDA", "spawn"}));
  }));
}

}  // namespace
}  // namespace rdmad::test
