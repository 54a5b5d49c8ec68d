// The contract in transports/transport.h, for every transport. Cases whose device is missing are
// skipped, unless RDMAD_TEST_REQUIRE_DEVICE is set, as it is in the guests and on modelled hosts.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <optional>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/environment.h"
#include "common/status.h"
#include "tests/sim/sim_transport.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"
#include "tests/transports/real_ports.h"
#include "transports/probe.h"

namespace rdmad::test {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(60);

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  struct Outcome {
    absl::Status status;
    std::atomic<int> calls = 0;
  };

  void SetUp() override {
    const absl::Status opened = Open();
    if (!opened.ok() && NeedsDevice(GetParam()) &&
        GetVariable("RDMAD_TEST_REQUIRE_DEVICE").empty()) {
      GTEST_SKIP() << opened;
    }
    ASSERT_TRUE(Succeeds(opened));
    channel = Connect();
  }

  void TearDown() override {
    channel.reset();
    for (const Outcome& outcome : outcomes_) Wait(outcome).IgnoreError();
    for (const Outcome& outcome : outcomes_) EXPECT_EQ(outcome.calls, 1);
  }

  std::unique_ptr<Channel> Connect(int lanes = 1) {
    std::unique_ptr<Channel> dialled = Must(reader->Dial(lanes));
    accepted_.push_back(Must(holder->Accept(dialled->address())));
    EXPECT_TRUE(Succeeds(dialled->Connect(accepted_.back().address, holder->LoopbackHost())));
    return dialled;
  }

  Slice Source(uint64_t size_bytes) {
    const Slice slice = {Must(Segment::Create(1, size_bytes)), 0, size_bytes};
    for (uint64_t i = 0; i < size_bytes; ++i)
      slice.data()[i] = static_cast<std::byte>((i * 2654435761U) >> 13U | 1U);
    return slice;
  }

  Slice Target(uint64_t size_bytes) {
    const Slice slice = {Must(Segment::Create(2, size_bytes)), 0, size_bytes};
    EXPECT_TRUE(Succeeds(reader->Register(slice).status()));
    return slice;
  }

  std::pair<const Outcome*, ReadDone> NewOutcome() {
    Outcome* outcome = &outcomes_.emplace_back();
    return {outcome, [outcome](absl::Status status) {
              outcome->status = std::move(status);
              ++outcome->calls;
            }};
  }

  const Outcome& StartRead(const RemoteSlice& source, const Slice& target) {
    auto [outcome, done] = NewOutcome();
    channel->Read(source, target, std::move(done));
    return *outcome;
  }

  bool Eventually(absl::FunctionRef<bool()> condition) {
    if (GetParam() == "simulated") return runtime_.RunUntil(condition, kPatience);
    const absl::Time deadline = MonotonicNow() + kPatience;
    while (!condition() && MonotonicNow() < deadline) absl::SleepFor(absl::Milliseconds(1));
    return condition();
  }

  absl::Status Wait(const Outcome& outcome) {
    EXPECT_TRUE(Eventually([&] { return outcome.calls > 0; })) << "a read never finished";
    return outcome.calls > 0 ? outcome.status : Internal("unfinished");
  }

  absl::Status Read(const RemoteSlice& source, const Slice& target) {
    return Wait(StartRead(source, target));
  }

  static bool Equal(const Slice& a, const Slice& b) {
    return std::memcmp(a.data(), b.data(), a.size_bytes) == 0;
  }
  static bool Untouched(const Slice& slice) {
    return std::ranges::all_of(slice.bytes(), [](std::byte b) { return b == std::byte{0}; });
  }

 private:
  absl::Status Open() {
    for (std::shared_ptr<Port>* port : {&holder, &reader}) {
      RDMAD_ASSIGN_OR_RETURN(*port, GetParam() == "simulated"
                                        ? NewSimTransport(wire_)->Open("simulated0", nullptr)
                                        : OpenRealPort(GetParam()));
    }
    return absl::OkStatus();
  }

  SimRuntime runtime_{1};
  SimWire wire_{runtime_, "simulated"};
  std::deque<Outcome> outcomes_;
  std::vector<Accepted> accepted_;

 protected:
  std::shared_ptr<Port> holder;
  std::shared_ptr<Port> reader;
  std::unique_ptr<Channel> channel;
};
INSTANTIATE_TEST_SUITE_P(All, Conformance,
                         testing::Values("simulated", "tcp", "tls", "disk", "verbs", "rdma_cm",
                                         "efa", "libfabric_offsets", "libfabric_addresses",
                                         "libfabric_bound"),
                         [](const auto& instance) { return instance.param; });

TEST_P(Conformance, TheProbePassesOnThePatternAndOnNothingElse) {  // LOUD
  for (const bool genuine : {true, false}) {
    const Grant pattern =
        Must(holder->Expose(genuine ? Must(NewProbePattern(kProbeBytes)) : Source(kMiB)));
    auto [outcome, done] = NewOutcome();
    Probe(*reader, *channel, pattern.remote, std::move(done));
    EXPECT_EQ(Wait(*outcome).code(), genuine ? Code::kOk : Code::kDataLoss);
  }
}

TEST_P(Conformance, TheProbeNamesTheOneWrongByte) {  // LOUD
  for (const uint64_t at : {0UL, 2007UL, 2008UL, kProbeBytes - 1}) {
    const Slice damaged = Must(NewProbePattern(kProbeBytes));
    damaged.data()[at] ^= std::byte{1};
    const Grant pattern = Must(holder->Expose(damaged));
    auto [outcome, done] = NewOutcome();
    Probe(*reader, *channel, pattern.remote, std::move(done));
    const std::string words = "wrong data at byte " + std::to_string(at) + " of";
    EXPECT_TRUE(Fails(Wait(*outcome), Code::kDataLoss, {words}));
  }
}

TEST_P(Conformance, TheProbeTellsOneDaemonsPatternFromAnothers) {  // LOUD
  constexpr uint64_t kSignature = 0xFF00'1234'FE01'9ABC;
  const Grant pattern = Must(holder->Expose(Must(NewProbePattern(kProbeBytes, kSignature))));
  for (const uint64_t expected : {kSignature, kSignature + 1}) {
    auto [outcome, done] = NewOutcome();
    Probe(*reader, *channel, pattern.remote, std::move(done), expected);
    const absl::Status verdict = Wait(*outcome);
    EXPECT_EQ(verdict.ok(), expected == kSignature);
    EXPECT_EQ(Finding::Of(verdict).problem == Problem::kWrongNode, expected != kSignature);
  }
}

TEST_P(Conformance, ReadsFillExactlyTheirTargets) {
  for (const uint64_t size :
       {0UL, 1UL, 1023UL, 4097UL, kMiB, (9 * kMiB) + 3}) {  // The last exceeds rxe's message limit.
    SCOPED_TRACE(size);
    const Slice source = {Source(size + 7).segment, 7, size};
    const SegmentRef segment = Target(size + 10).segment;
    const Grant grant = Must(holder->Expose(source));
    ASSERT_TRUE(Succeeds(Read(grant.remote, {segment, 5, size})));
    EXPECT_TRUE(Equal(source, {segment, 5, size}));
    EXPECT_TRUE(Untouched({segment, 0, 5}) && Untouched({segment, 5 + size, 5}));
  }
}

TEST_P(Conformance, OneGrantServesReadsOfAnyPartOfIt) {
  const Slice source = Source(kMiB).Part(7, kMiB - 7);
  const Grant grant = Must(holder->Expose(source));
  for (const uint64_t start : {1UL, 70'001UL, source.size_bytes - 5000}) {
    RemoteSlice part = grant.remote;
    part.start_bytes = start;
    const Slice target = Target(5000);
    ASSERT_TRUE(Succeeds(Read(part, target)));
    EXPECT_TRUE(Equal(source.Part(start, 5000), target));
  }
}

TEST_P(Conformance, FarMoreReadsThanTheQueueHoldsAllFinish) {
  channel = Connect(/*lanes=*/3);
  const Slice source = Source(2 * kMiB);
  const Slice target = Target(source.size_bytes);
  Dice dice(1);
  std::vector<Grant> grants;
  std::vector<const Outcome*> reads;
  for (uint64_t offset = 0, size = 0; offset < source.size_bytes; offset += size) {
    size =
        std::min<uint64_t>(dice.OneIn(10) ? 0 : dice.Between(1, 4000), source.size_bytes - offset);
    grants.push_back(Must(holder->Expose({source.segment, offset, size})));
    reads.push_back(&StartRead(grants.back().remote, {target.segment, offset, size}));
  }
  for (const Outcome* read : reads) ASSERT_TRUE(Succeeds(Wait(*read)));
  EXPECT_TRUE(Equal(source, target));
}

TEST_P(Conformance, AWrongKeyFailsOnlyThatChannel) {  // ALONE
  const Slice source = Source(4096);
  const Grant grant = Must(holder->Expose(source));
  std::unique_ptr<Channel> bystander = Connect();
  const Slice target = Target(4096);
  EXPECT_FALSE(Read({grant.remote.address, grant.remote.key ^ 0x5A5A00U}, target).ok());
  EXPECT_TRUE(Untouched(target));

  channel = std::move(bystander);
  EXPECT_TRUE(Succeeds(Read(grant.remote, target)));
  EXPECT_TRUE(Equal(source, target));
}

TEST_P(Conformance, AReadBeyondTheExposedMemoryFails) {
  const Grant grant = Must(holder->Expose(Source(4096)));
  EXPECT_FALSE(Read(grant.remote, Target(8192)).ok());
}

TEST_P(Conformance, AReadThatStartsTooLateInTheExposedMemoryFails) {
  Grant grant = Must(holder->Expose(Source(4096)));
  grant.remote.start_bytes = 4000;
  EXPECT_FALSE(Read(grant.remote, Target(97)).ok());
}

TEST_P(Conformance, AGrantPinsItsSegmentAndNothingElseDoes) {  // PINNED
  std::optional<Grant> grant;
  std::weak_ptr<Segment> watched;
  {
    const Slice source = Source(4096);
    watched = source.segment;
    grant = Must(holder->Expose(source));
  }
  const RemoteSlice remote = grant->remote;
  EXPECT_TRUE(Succeeds(Read(remote, Target(4096))));
  EXPECT_FALSE(watched.expired());
  grant.reset();
  EXPECT_TRUE(Eventually([&] { return watched.expired(); }));
  EXPECT_FALSE(Read(remote, Target(4096)).ok());
}

TEST_P(Conformance, NothingIsWrittenAfterAnAbortedReadIsReported) {  // PINNED
  constexpr uint64_t kReadBytes = kMiB;
  const Slice target = Target(32 * kReadBytes);
  const Grant grant = Must(holder->Expose(Source(kReadBytes)));
  std::vector<const Outcome*> reads;
  for (uint64_t offset = 0; offset < target.size_bytes; offset += kReadBytes) {
    reads.push_back(&StartRead(grant.remote, {target.segment, offset, kReadBytes}));
  }
  ASSERT_TRUE(Succeeds(Wait(*reads.front())));
  channel->Abort(absl::CancelledError("enough"));
  for (const Outcome* read : reads) {
    const absl::Status status = Wait(*read);
    EXPECT_TRUE(status.ok() || absl::IsCancelled(status)) << status;
  }
  std::ranges::fill(target.bytes(), std::byte{0});
  EXPECT_TRUE(
      Fails(Read(grant.remote, {target.segment, 0, kReadBytes}), Code::kCancelled, {"enough"}));

  channel = Connect();  // A whole read on another channel gives stragglers time to land.
  EXPECT_TRUE(Succeeds(Read(grant.remote, Target(kReadBytes))));
  EXPECT_TRUE(Untouched(target));
}

TEST_P(Conformance, DestroyingAChannelReportsItsReadsAndFreesTheirTargets) {  // BOUNDED
  const Grant grant = Must(holder->Expose(Source(4 * kMiB)));
  std::weak_ptr<Segment> watched;
  for (int i = 0; i < 4; ++i) {
    const Slice target = Target(4 * kMiB);
    watched = target.segment;
    StartRead(grant.remote, target);
  }
  channel.reset();
  EXPECT_TRUE(Eventually([&] { return watched.expired(); }));
}

TEST_P(Conformance, AnAddressThatComesAgainOutlivesItsEarlierConnection) {  // ALONE
  channel = Must(reader->Dial(1));
  std::optional<Accepted> earlier = Must(holder->Accept(channel->address()));
  const Accepted later = Must(holder->Accept(channel->address()));
  earlier.reset();
  ASSERT_TRUE(Succeeds(channel->Connect(later.address, holder->LoopbackHost())));
  const Grant grant = Must(holder->Expose(Source(4096)));
  EXPECT_TRUE(Succeeds(Read(grant.remote, Target(4096))));
}

TEST_P(Conformance, GarbageAddressesAreErrors) {  // ALONE
  for (const std::string& garbage :
       {std::string(), std::string("garbage"), std::string(1000, '\xff')}) {
    EXPECT_FALSE(holder->Accept(garbage).ok());
    EXPECT_FALSE(Must(reader->Dial(1))->Connect(garbage, holder->LoopbackHost()).ok());
  }
}

}  // namespace
}  // namespace rdmad::test
