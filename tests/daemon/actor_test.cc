#include <future>
#include <optional>

#include "daemon/actor/supervisor.h"
#include "daemon/actor/thread_runtime.h"
#include "daemon/base/log.h"
#include "daemon/plan/lru_cache.h"
#include "tests/sim/sim_runtime.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

class Counter final : public Actor {
 public:
  using Actor::Actor;

  void Next(Reply<int> reply) { reply(++count_); }
  void Hold(Reply<int> reply) { held_ = std::move(reply); }
  void Throw() { throw std::runtime_error("broken"); }

 private:
  int count_ = 0;
  Reply<int> held_;
};

class ActorTest : public testing::Test {
 protected:
  ActorTest() {
    SetLogLevel(LogLevel::kOff);
    root.mailbox()->Attach(parent, [this](const absl::Status& cause) { escalated = cause; });
  }

  void Start(OnFailure policy) {
    supervisor.Start(counter.mailbox(), policy,
                     [this] { return std::make_unique<Counter>(counter); });
  }

  void Crash(size_t times) {
    for (size_t i = 0; i < times; ++i) {
      counter.Send(&Counter::Throw);
      Settle();
    }
  }

  absl::StatusOr<int> Next() {
    absl::StatusOr<int> result;
    counter.Send(&Counter::Next,
                 Reply<int>([&](absl::StatusOr<int> answer) { result = std::move(answer); }));
    Settle();
    return result;
  }

  void Settle() { runtime.RunFor(absl::Milliseconds(100)); }

  SimRuntime runtime{1};
  ActorRef<Counter> root{runtime, "root"};
  ActorRef<Counter> counter{runtime, "counter"};
  Counter parent{root};
  Supervisor supervisor{root.mailbox()};
  absl::Status escalated;
};

TEST_F(ActorTest, MessagesArriveInOrderAndNeverInline) {
  Start(OnFailure::kEscalate);
  std::vector<int> answers;
  for (int i = 1; i <= 100; ++i) {
    counter.Send(&Counter::Next,
                 parent.IfOk<int>([&answers, i](int n) { answers.push_back(n - i); }));
  }
  EXPECT_TRUE(answers.empty());
  Settle();
  EXPECT_EQ(answers, std::vector(100, 0));
}

TEST_F(ActorTest, ARestartGivesFreshStateAndAnswersThoseWhoWaited) {  // BOUNDED
  Start(OnFailure::kRestart);
  EXPECT_EQ(Must(Next()), 1);
  absl::Status heard;
  counter.Send(&Counter::Hold, parent.Then<int>([&](const absl::StatusOr<int>& answer) {
    heard = answer.status();
  }));
  Crash(1);
  EXPECT_TRUE(Fails(heard, Code::kUnavailable));
  EXPECT_EQ(Must(Next()), 1);
  EXPECT_TRUE(Fails(supervisor.Report().at(0).last_failure, Code::kInternal, {"broken"}));
}

TEST_F(ActorTest, AnActorWithLoansIsNeverRestarted) {  // PINNED
  Start(OnFailure::kEscalate);
  Crash(1);
  EXPECT_TRUE(Fails(escalated, Code::kInternal, {"actor counter", "broken"}));
  EXPECT_TRUE(Fails(Next(), Code::kUnavailable));
}

TEST_F(ActorTest, TheRestartBudgetRefillsAndThenEscalates) {
  Start(OnFailure::kRestart);
  Crash(Supervisor::kMaxRestarts);
  runtime.RunFor(Supervisor::kRestartWindow);
  Crash(Supervisor::kMaxRestarts);
  EXPECT_TRUE(Succeeds(escalated));
  Crash(1);
  EXPECT_TRUE(Fails(escalated, Code::kInternal));
}

TEST_F(ActorTest, AFlappingDeviceOnlyPauses) {  // ALONE
  Start(OnFailure::kKeepRestarting);
  Crash(Supervisor::kMaxRestarts + 1);
  EXPECT_FALSE(supervisor.Report().at(0).running);
  runtime.RunFor(Supervisor::kRestartWindow);
  EXPECT_EQ(Must(Next()), 1);
  EXPECT_TRUE(Succeeds(escalated));
}

TEST_F(ActorTest, DestroyingAnActivityCancelsItsCallbacks) {
  std::optional<Activity> job(std::in_place, root.mailbox());
  int calls = 0;
  Reply<void> late = job->Then<void>([&](const absl::Status&) { ++calls; });
  job->Then<void>([&](const absl::Status&) { ++calls; })(absl::OkStatus());
  const Timer timer = job->After(absl::Milliseconds(1), [&] { ++calls; });
  EXPECT_FALSE(late.abandoned());
  job.reset();
  EXPECT_TRUE(late.abandoned());
  late(absl::OkStatus());
  Settle();
  EXPECT_EQ(calls, 0);
}

TEST(LruCacheTest, KeepsTheRecentAndFindsWhatIsStillInUse) {
  LruCache<int> cache(2);
  const auto held = cache.Insert("held", std::make_shared<int>(1), 1);
  for (const char* key : {"a", "b", "c"}) cache.Insert(key, std::make_shared<int>(2), 1);
  EXPECT_EQ(cache.Find("a"), nullptr);
  EXPECT_NE(cache.Find("b"), nullptr);
  EXPECT_EQ(cache.Insert("held", std::make_shared<int>(3), 1), held);
  EXPECT_EQ(cache.Find("c"), nullptr);
}

// Something that only an actor may do.
struct ActorsCall {
  const char* name;
  void (*make)(Counter& actor, Timer& timer);
};

void PrintTo(const ActorsCall& call, std::ostream* out) { *out << call.name; }

class ControlThreadDeathTest : public testing::TestWithParam<ActorsCall> {
 protected:
  ControlThreadDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static void CallInSimulation(bool on_worker) {
    SimRuntime runtime(1);
    Counter actor(ActorRef<Counter>(runtime, "counter"));
    Timer timer = actor.After(absl::Hours(1), [] {});
    const auto call = [&] { GetParam().make(actor, timer); };
    on_worker ? runtime.Offload(Work::kCompute, call) : runtime.Post({}, call);
    runtime.RunFor(absl::Seconds(1));
  }

  static void CallOnThreads(bool on_worker) {
    ThreadRuntime runtime(1);
    std::optional<Counter> actor;
    Timer timer;
    runtime.RunAndWait([&] {
      timer = actor.emplace(ActorRef<Counter>(runtime, "counter")).After(absl::Hours(1), [] {});
    });
    std::packaged_task<void()> call([&] { GetParam().make(*actor, timer); });
    std::future<void> called = call.get_future();
    on_worker ? runtime.Offload(Work::kCompute, std::move(call))
              : runtime.Post({}, std::move(call));
    called.get();
    runtime.Stop();
  }
};

TEST_P(ControlThreadDeathTest, OnlyAWorkerIsStopped) {
  CallOnThreads(/*on_worker=*/false);
  EXPECT_DEATH(CallOnThreads(/*on_worker=*/true), "OnControlThread");
}

TEST_P(ControlThreadDeathTest, OnlyASimulatedWorkerIsStopped) {
  CallInSimulation(/*on_worker=*/false);
  EXPECT_DEATH(CallInSimulation(/*on_worker=*/true), "OnControlThread");
}

INSTANTIATE_TEST_SUITE_P(
    Calls, ControlThreadDeathTest,
    testing::Values(
        ActorsCall{"Attach", [](Counter& actor, Timer&) { actor.mailbox()->Attach(actor, {}); }},
        ActorsCall{"Detach", [](Counter& actor, Timer&) { actor.mailbox()->Detach(); }},
        ActorsCall{"Run", [](Counter& actor, Timer&) { actor.mailbox()->Run([] {}); }},
        ActorsCall{"Fail", [](Counter& actor, Timer&) { actor.mailbox()->Fail(Internal("bug")); }},
        ActorsCall{
            "StartTimer",
            [](Counter& actor, Timer&) { const Timer other = actor.After(absl::Hours(1), [] {}); }},
        ActorsCall{"CancelTimer", [](Counter&, Timer& timer) { timer.Cancel(); }}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace rdmad::test
