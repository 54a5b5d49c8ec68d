#include <sys/eventfd.h>

#include <atomic>

#include "absl/time/clock.h"
#include "common/host_port.h"
#include "common/names.h"
#include "common/poller.h"
#include "common/status.h"
#include "common/text.h"
#include "common/thread_pool.h"
#include "common/units.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

TEST(TextTest, PrintableKeepsUnicodeAndEscapesWhatSteersATerminal) {
  EXPECT_EQ(Printable("层.é 🙂"), "层.é 🙂");
  EXPECT_EQ(Printable("a\n\x1b[2J\xc2\x9b"), "a\\u000a\\u001b[2J\\u009b");
  EXPECT_EQ(Printable(std::string{'\xe2', '\x80', '\xae'}), "\\u202e");
  EXPECT_EQ(Printable("\xff\xe4\xb8"), "\\xff\\xe4\\xb8");
}

TEST(TextTest, Utf8IsStrict) {
  EXPECT_TRUE(IsUtf8("\xf4\x8f\xbf\xbf"));
  for (const char* bad : {"\x80", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe4\xb8"}) {
    EXPECT_FALSE(IsUtf8(bad)) << Printable(bad);
  }
}

TEST(TextTest, LongTextIsCutBetweenCharacters) {
  EXPECT_EQ(Abbreviate("层层层", 7), "层层...");
  EXPECT_EQ(ListSome({"a", "b", "c"}, 2), "a, b and 1 more");
  EXPECT_EQ(FormatRanks({0, 1, 2, 7}), "ranks 0-2, 7");
}

TEST(TextTest, OneOfAThingIsSingular) {
  EXPECT_EQ(FormatCount(0, "tensor"), "0 tensors");
  EXPECT_EQ(FormatCount(1, "tensor"), "1 tensor");
}

TEST(NamesTest, NoNameCanActAsAPath) {
  for (const char* good : {"policy", "org/model", "模型 v1.2", "..a"}) {
    EXPECT_TRUE(Succeeds(CheckCompoundName("name", good)));
  }
  for (const char* bad : {"", ".", "..", "../x", "a/../b", "/a", "a/", "a//b", "a\n", "\xff"}) {
    EXPECT_TRUE(Fails(CheckCompoundName("name", bad), Code::kInvalidArgument)) << Printable(bad);
  }
  EXPECT_TRUE(Fails(CheckName("name", "a/b"), Code::kInvalidArgument, {"slash"}));
  EXPECT_TRUE(Fails(CheckName("name", std::string(256, 'a')), Code::kInvalidArgument, {"255"}));
}

TEST(UnitsTest, ParsesSizes) {
  EXPECT_EQ(Must(ParseSize("8GiB")), 8 * kGiB);
  EXPECT_EQ(Must(ParseSize("512m")), 512 * kMiB);
  EXPECT_EQ(Must(ParseSize("2Ti")), 2 * kTiB);
  EXPECT_EQ(Must(ParseSize(" 1.5 GB ")), 1'500'000'000);
  EXPECT_EQ(Must(ParseSize("4096")), 4096);
  for (const char* bad : {"", "G", "-1G", "1,5G", "1.2.3M", "1e3", "8GiBs", "99999999999T"}) {
    EXPECT_TRUE(Fails(ParseSize(bad), Code::kInvalidArgument, {"8GiB"})) << bad;
  }
}

TEST(HostPortTest, RoundTripsAndRefuses) {
  for (const char* good : {"node-a.cluster:7450", "10.0.0.1:0", "[::1]:65535"}) {
    EXPECT_EQ(Must(HostPort::Parse(good)).ToString(), good);
  }
  for (const char* bad :
       {"", "host", ":1", "host:", "host:65536", "host:-1", "::1:80", "a/b:1", "[]:1"}) {
    EXPECT_TRUE(Fails(HostPort::Parse(bad), Code::kInvalidArgument, {"HOST:PORT"})) << bad;
  }
}

TEST(StatusTest, AFailureWithNoErrnoIsStillAFailure) { EXPECT_FALSE(ErrnoError(0, "call").ok()); }

TEST(PollerTest, AFinishedSourceIsNotSteppedAgain) {  // ALONE
  // It is always readable and lasts past a tick, so an event and a tick are due together.
  struct Slow final : Poller::Source {
    int fd() const override { return event.get(); }
    Poller::Next Step() override {
      if (++steps > 1) return Poller::Next::kFinished;
      absl::SleepFor(2 * Poller::kTickInterval);
      return Poller::Next::kReadable;
    }
    UniqueFd event{eventfd(1, EFD_CLOEXEC)};
    std::atomic<int> steps = 0;
  };
  const auto source = std::make_shared<Slow>();
  const std::unique_ptr<Poller> poller = Must(Poller::Start("test"));
  poller->Wake(source);
  while (source->steps < 2) absl::SleepFor(absl::Milliseconds(10));
  poller->Stop();
  EXPECT_EQ(source->steps, 2);
}

TEST(ThreadPoolTest, NestedLoopsVisitEveryIndexOnce) {
  for (const int threads : {0, 1, 3}) {
    ThreadPool pool("test", threads);
    std::vector<std::atomic<int>> visits(400);
    pool.ParallelFor(
        20, [&](size_t i) { pool.ParallelFor(20, [&](size_t j) { ++visits[(20 * i) + j]; }); });
    for (const std::atomic<int>& count : visits) ASSERT_EQ(count, 1);
  }
}

}  // namespace
}  // namespace rdmad::test
