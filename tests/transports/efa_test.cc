// What sharing an endpoint must not cost, on libfabric's real efa provider.

#include <gmock/gmock.h>

#include <numeric>

#include "tests/transports/efa_lab.h"
#include "transports/libfabric/port.h"

namespace rdmad::test {
namespace {

using testing::Contains;

constexpr int kDevices = 12;
constexpr int kStoppedAnswering = 13;
constexpr int kNeverAnswered = 15;

int64_t Sum(const std::vector<int64_t>& numbers) {
  return std::accumulate(numbers.begin(), numbers.end(), int64_t{0});
}

bool Untouched(const Slice& slice) {
  return std::ranges::all_of(slice.bytes(), [](std::byte b) { return b == std::byte{0}; });
}

TEST_F(Efa, MoreChannelsThanTheDeviceHasQueuePairsTakeNone) {
  Start();
  const size_t made_before = Logged("queue_pair", 0).size();
  const int64_t handles_before = Sum(Logged("address_handle", 0));
  std::vector<Link> links(300);
  for (Link& link : links) link = Connect(*reader, *holder);
  for (const Link& link : links) ASSERT_TRUE(Succeeds(Check(link, 100)));
  EXPECT_EQ(Logged("queue_pair", 0).size(), made_before);
  EXPECT_EQ(Sum(Logged("address_handle", 0)), handles_before + 1);
  EXPECT_EQ(holder->Usage().at("readers"), "1");

  links.clear();
  EXPECT_TRUE(Eventually([&] { return Sum(Logged("address_handle", 0)) == handles_before; }));
  EXPECT_TRUE(Eventually([&] { return holder->Usage().at("readers") == "0"; }));
}

TEST_F(Efa, ChannelsComeAndGoBesideOneThatReads) {  // ALONE
  Start();
  const Link steady = Connect(*reader, *holder);
  const Slice target = Target(*reader, kMiB);
  for (int round = 0; round < 20; ++round) {
    std::ranges::fill(target.bytes(), std::byte{0});
    const Pending read = StartRead(steady, target);
    const Link temporary = Connect(*reader, *holder);
    ASSERT_TRUE(Succeeds(Check(temporary)));
    StartRead(temporary, Target(*reader, kMiB));  // It is closed with this under way.
    ASSERT_TRUE(Succeeds(Wait(read)));
    ASSERT_TRUE(std::ranges::equal(target.bytes(), pattern.bytes()));
  }
  EXPECT_TRUE(Logged("efa_error", 0).empty());
}

TEST_F(Efa, WhicheverEndForgetsTheOtherTheyShakeHandsAgain) {
  Start();
  std::vector<Link> halves;
  for (const bool reader_forgets : {true, true, false, true, false, false, true}) {
    Link& link = halves.emplace_back(Connect(*reader, *holder));
    ASSERT_TRUE(Succeeds(Check(link)));
    EXPECT_EQ(link.channel->Inspect().detail, "native reads");
    for (Link& half : halves) reader_forgets ? half.channel.reset() : half.accepted.hold.reset();
    ASSERT_TRUE(Eventually([&] {
      return (reader_forgets ? reader->Usage().at("holders") : holder->Usage().at("readers")) ==
             "0";
    }));
  }
}

TEST_F(Efa, AChannelThatIsDialledAsTheLastOneClosesWorks) {
  Start();
  Link last = Connect(*reader, *holder);
  ASSERT_TRUE(Succeeds(Check(last)));
  Link next = {Must(reader->Dial(1))};
  next.accepted = Must(holder->Accept(next.channel->address()));
  last.channel.reset();
  const std::shared_ptr<Port> another = Open(2);  // Its read gives the port time to notice.
  ASSERT_TRUE(Succeeds(Check(Connect(*reader, *another))));
  ASSERT_TRUE(Succeeds(next.channel->Connect(next.accepted.address, "")));
  next.grant = last.grant;
  ASSERT_TRUE(Succeeds(Check(next)));
  EXPECT_EQ(next.channel->Inspect().detail, "native reads");
}

TEST_F(Efa, AHandshakeThatWasLostIsTriedAgain) {
  Start(/*stall_timeout=*/absl::Seconds(1));
  Change(0, "timeout_ms", 200);
  Change(1, "cut", true);
  Link lost = Connect(*reader, *holder);
  EXPECT_EQ(Finding::Of(Check(lost)).problem, Problem::kEfaUnreachable);
  EXPECT_THAT(Logged("efa_error", 0), Contains(kNeverAnswered));
  Change(0, "timeout_ms", 5000);
  Change(1, "cut", false);
  EXPECT_TRUE(Succeeds(Check(Connect(*reader, *holder))));
}

TEST_F(Efa, OnlyAPeersSilenceEndsTheWaitForARead) {  // LOUD
  constexpr absl::Duration kPatience = absl::Seconds(1);
  Start(kDefaultStallTimeout);
  const std::shared_ptr<Port> another = Open(2);  // It has the holder build its pools.
  ASSERT_TRUE(Succeeds(Wait(StartRead(Connect(*another, *holder), Target(*another, 1)))));
  const Link link = Connect(*reader, *holder);
  const Slice target = Target(*reader, kProbeBytes);
  const auto read = [&] {
    return ReadOrGiveUp(*reader, *link.channel, link.grant.remote, target, kPatience);
  };

  Change(0, "register_seconds_per_gib", 900);  // 1.17's first read then takes 2 s.
  EXPECT_TRUE(Succeeds(read()));
  if (reader->info().detail.starts_with("libfabric 1.17")) {
    EXPECT_GT(reader->TimeUnattended(), kPatience);
  }

  Change(0, "timeout_ms", 3000);
  Change(1, "cut", true);
  EXPECT_EQ(read().message(), "it got no answer within 1.0 s");
}

TEST_F(Efa, AHolderThatRestartsInTheSamePlaceIsReadAgain) {
  Start();
  Link before = Connect(*reader, *holder);
  ASSERT_TRUE(Succeeds(Check(before)));
  const std::string old_address = before.accepted.address;
  before.accepted = {};
  before.grant = {before.grant.remote};
  holder.reset();
  holder = Open(1);
  const Link after = Connect(*reader, *holder);
  constexpr size_t kThroughQueuePair = 4 + 18;
  ASSERT_EQ(after.accepted.address.substr(0, kThroughQueuePair),
            old_address.substr(0, kThroughQueuePair));
  EXPECT_TRUE(Succeeds(Check(after)));
  EXPECT_FALSE(Check(before).ok());
  EXPECT_TRUE(Succeeds(Check(after)));
}

// The device is slower to give up than a channel, and the silent ones want more than the queue.
TEST_F(Efa, SilentHoldersHoldUpNobodyElse) {  // ALONE, BOUNDED
  Start(/*stall_timeout=*/absl::Seconds(2));
  Change(0, "timeout_ms", 4000);
  std::vector<std::shared_ptr<Port>> holders;
  std::vector<Link> links;
  for (int device = 2; device < kDevices; ++device) {
    links.push_back(Connect(*reader, *holders.emplace_back(Open(device))));
    ASSERT_TRUE(Succeeds(Check(links.back())));
  }
  for (int device = 2; device < kDevices; ++device) Change(device, "cut", true);
  const Slice target = Target(*reader, kMiB);
  std::vector<Pending> doomed;
  for (const Link& link : links) {
    for (int i = 0; i < 40; ++i) doomed.push_back(StartRead(link, target));
  }
  for (const bool aborted : {false, true}) {
    EXPECT_TRUE(Succeeds(Check(Connect(*reader, *holder))));
    EXPECT_TRUE(Logged("efa_error", 0).empty()) << "it waited for the device to give up";
    if (!aborted) links.front().channel->Abort(absl::CancelledError("enough"));
  }
  for (const Pending& read : doomed) EXPECT_FALSE(Wait(read).ok());
  EXPECT_TRUE(Eventually([] { return !Logged("efa_error", 0).empty(); }));
  EXPECT_THAT(Logged("efa_error", 0), testing::Each(kStoppedAnswering));

  Change(2, "cut", false);
  EXPECT_TRUE(Succeeds(Check(Connect(*reader, *holders.front()))));
  EXPECT_EQ(port_failures, 0);
}

TEST_F(Efa, BytesThatComeLateNeverReachAnAbortedTarget) {  // PINNED
  Start();
  const Link link = Connect(*reader, *holder);
  ASSERT_TRUE(Succeeds(Check(link)));
  const size_t before = Logged("read", 0).size();
  Change(0, "bytes_per_second", 80'000);
  const Slice target = Target(*reader, 8 * 8 * kKiB);
  std::vector<Pending> reads;
  reads.reserve(8);
  for (uint64_t i = 0; i < 8; ++i)
    reads.push_back(StartRead(link, target.Part(i * 8 * kKiB, 8 * kKiB)));
  ASSERT_TRUE(Eventually([&] { return Logged("read", 0).size() > before; }));
  link.channel->Abort(absl::CancelledError("enough"));
  for (const Pending& read : reads) Wait(read).IgnoreError();
  std::ranges::fill(target.bytes(), std::byte{0});

  ASSERT_TRUE(Eventually([&] { return Logged("read", 0).size() >= before + reads.size(); }));
  EXPECT_TRUE(Succeeds(Check(Connect(*reader, *holder), 100)));
  EXPECT_TRUE(Untouched(target));
}

TEST_F(Efa, ReadsThatTheDeviceKeepsCostThePortAndThenEnd) {  // BOUNDED
  Start(/*stall_timeout=*/absl::Milliseconds(700));
  const Link link = Connect(*reader, *holder);
  ASSERT_TRUE(Succeeds(Check(link)));
  Change(0, "timeout_ms", 5500);
  Change(1, "cut", true);
  const int64_t queue_pairs = Sum(Logged("queue_pair", 0));
  EXPECT_TRUE(Fails(Check(link), Code::kDeadlineExceeded, {"no data arrived"}));
  EXPECT_EQ(port_failures, 1);
  EXPECT_EQ(Sum(Logged("queue_pair", 0)), queue_pairs - 1);  // PINNED
}

TEST_F(Efa, ReadsThatFailByTheThousandDoNotWedgeThePort) {
  Start();
  const Slice target = Target(*reader, 1);
  const Link steady = Connect(*reader, *holder);
  while (port_failures == 0 && Logged("efa_error", 0).size() < 9000) {
    for (int channels = 0; channels < 30; ++channels) {
      Link link = Connect(*reader, *holder);
      link.grant.remote.key ^= 0x5A5A00U;
      Pending last;
      for (int i = 0; i < 32; ++i) last = StartRead(link, target);
      ASSERT_TRUE(Fails(Wait(last), Code::kUnavailable, {"provider error 7"}));
    }
  }
  EXPECT_EQ(port_failures > 0, reader->info().detail.starts_with("libfabric 1.17"));
  EXPECT_TRUE(Succeeds(Check(steady)));
}

TEST_F(Efa, ReadsAreSeenThroughTheCountersCache) {
  Start();
  for (int i = 0; i < 10; ++i) {
    const Link link = Connect(*reader, *holder);
    ASSERT_TRUE(Succeeds(Check(link, 100)));
    EXPECT_EQ(link.channel->Inspect().detail, "native reads");
  }
}

TEST_F(Efa, ReadsThatTheCounterDoesNotShowAreWarnedOf) {  // LOUD
  Start();
  const auto library = Must(libfabric::Library::Load());
  const auto devices = Must(library->ListDomains(libfabric::kEfa, /*for_gpus=*/false));
  reader = Must(libfabric::OpenPort(
      Must(libfabric::Domain::Open(library, devices.back())),
      {.stall_timeout = kDefaultStallTimeout, .count_native_bytes = [] { return 7; }},
      std::make_shared<PinLedger>(kGiB)));
  const Link link = Connect(*reader, *holder);
  ASSERT_TRUE(Succeeds(Check(link)));
  EXPECT_THAT(link.channel->Inspect().findings.at(0).message,
              testing::HasSubstr("rdma_read_bytes"));
}

}  // namespace
}  // namespace rdmad::test
