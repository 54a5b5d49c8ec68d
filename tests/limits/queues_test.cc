// Admission, the workers' queues and waiting lists (BOUNDED).

#include <future>
#include <list>
#include <thread>

#include "daemon/actor/actor.h"
#include "daemon/actor/admission.h"
#include "daemon/actor/thread_runtime.h"
#include "daemon/plan/workspace.h"
#include "tests/limits/caps.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

TEST(QueueLimitsTest, FloodsLeaveRoomForModestCallers) {  // ALONE
  const Caps caps(16 * kMiB);
  Admission admission;
  std::vector<Admission::Ticket> tickets;
  const auto fill = [&](uint64_t caller, int calls) {
    for (int i = 0; i < calls; ++i) tickets.push_back(Must(admission.Admit(caller, 0)));
  };
  for (uint64_t caller = 0; caller < 8; ++caller) fill(caller, 4096);
  for (uint64_t caller = 8; caller < 8 + 4096; ++caller) {
    fill(caller, 8);
    ASSERT_TRUE(Fails(admission.Admit(caller, 0), Code::kResourceExhausted, {"32768 calls"}));
  }
  EXPECT_TRUE(Fails(admission.Admit(99'999, 0), Code::kResourceExhausted, {"32768 calls"}));
  tickets.clear();
  fill(0, 4096);
}

TEST(QueueLimitsTest, ALargeCallKeepsItsPlacesUntilItIsAnsweredThoughItsCallerHasGone) {
  Admission admission;
  auto caller = std::make_shared<char>();
  Reply<int> reply = Admission::Hold(Must(admission.Admit(1, (256 * kMiB) - 1)),
                                     Reply<int>([](const absl::StatusOr<int>&) {}, caller));
  caller.reset();
  EXPECT_TRUE(reply.abandoned());
  EXPECT_TRUE(Fails(admission.Admit(1, 0), Code::kResourceExhausted, {"4096 calls"}));
  reply(0);
  EXPECT_TRUE(Succeeds(admission.Admit(1, 0)));
}

// The one compute worker hangs until the test lets it go on.
class HungWorkerTest : public testing::Test {
 protected:
  HungWorkerTest() {
    std::promise<void> hung;
    const std::future<void> has_hung = hung.get_future();
    runtime.Offload(Work::kCompute, [hung = std::move(hung), freed = go_on.get_future()]() mutable {
      hung.set_value();
      freed.wait();
    });
    has_hung.wait();
  }

  // Returns the error, if it is refused.
  absl::Status Ask(Work kind, const Interest& interest) {
    const auto answer = std::make_shared<absl::Status>();
    activity.Offload(
        kind, [] { return absl::OkStatus(); },
        Reply<void>(
            [answer, asker = std::this_thread::get_id()](const absl::Status& result) {
              if (std::this_thread::get_id() == asker) *answer = result;
            },
            interest));
    return *answer;
  }

  ThreadRuntime runtime{1};
  Activity activity{std::make_shared<Mailbox>(runtime, "")};
  std::promise<void> go_on;
};

TEST_F(HungWorkerTest, AFullQueueRefusesNewWorkAndTakesCompletions) {
  const Caps caps(128 * kMiB);
  const auto asker = std::make_shared<char>();
  for (int i = 0; i < 65'536; ++i) ASSERT_TRUE(Succeeds(Ask(Work::kCompute, asker)));
  EXPECT_TRUE(Fails(Ask(Work::kCompute, asker), Code::kUnavailable, {"65536 jobs"}));
  EXPECT_EQ(runtime.refusals().Of(Queue::kWorkers), 1);
  EXPECT_TRUE(Succeeds(Ask(Work::kPlanning, asker)));  // ALONE

  std::packaged_task<void()> completion([] {});
  std::future<void> completed = completion.get_future();
  runtime.Offload(Work::kCompute, std::move(completion));
  go_on.set_value();
  EXPECT_NO_THROW(completed.get());
}

TEST_F(HungWorkerTest, WorkThatNobodyWaitsForLeavesTheQueue) {
  const Caps caps(8 * kMiB);
  for (int i = 0; i < 200'000; ++i) {
    ASSERT_TRUE(Succeeds(Ask(Work::kCompute, std::make_shared<char>())));
  }
}

TEST(QueueLimitsTest, AWaitingListKeepsOnlyThoseWhoStillWait) {
  const auto patient = std::make_shared<char>();
  const auto waiter = [](const Interest& interest) {
    return Reply<void>([](const absl::Status&) {}, interest);
  };
  std::list<Reply<void>> list;
  for (int i = 0; i < 100; ++i) Enlist(list, waiter(patient));
  for (int i = 0; i < 10'000; ++i) Enlist(list, waiter({}));
  EXPECT_LE(list.size(), 200);
  EXPECT_EQ(std::ranges::count(list, false, &Reply<void>::abandoned), 100);
}

TEST(QueueLimitsTest, JobsThatDoNotFitInTheWorkspaceTogetherTakeTurns) {
  const plan::Workspace workspace(100);
  plan::Workspace::Reservation first = Must(workspace.Reserve(60, "one"));
  EXPECT_TRUE(Succeeds(workspace.Reserve(40, "another")));
  auto second = std::async(std::launch::async, [&] { return workspace.Reserve(41, "a third"); });
  EXPECT_EQ(second.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  first.reset();
  EXPECT_TRUE(Succeeds(second.get()));
}

}  // namespace
}  // namespace rdmad::test
