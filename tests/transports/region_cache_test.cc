#include "transports/region_cache.h"

#include <cerrno>

#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

// Too small for huge pages, so that each has 16 pages on any machine.
constexpr uint64_t kChunkBytes = 64 * kKiB;
constexpr uint64_t kChunkPages = kChunkBytes / kPageBytes;

class RegionCacheTest : public testing::Test {
 protected:
  void Open(uint64_t stated_chunks) {
    const auto make = [this](const Slice& range, auto) -> absl::StatusOr<MemoryRegion> {
      if (*held >= room) return RegistrationError(EIO, "a call");
      ++*held;
      return MemoryRegion{.remote_address = range.offset_bytes + 1000,
                          .remote_key = ++made,
                          .handle = {this, [count = held](void*) { --*count; }}};
    };
    cache = std::make_shared<RegionCache>(
        RegionCache::Spec{.port = "nic",
                          .limits = {kGiB, kChunkBytes, 1000, stated_chunks * kChunkPages},
                          .ledger = std::make_shared<PinLedger>(kGiB),
                          .make = make,
                          .now = [this] { return now; }});
  }

  static SegmentRef NewSegment(uint64_t chunks) {
    return Must(Segment::Create(1, chunks * kChunkBytes));
  }

  // One step of a loop. Returns how many of the segment's chunks got in.
  size_t Use(const SegmentRef& segment) {
    now += absl::Minutes(1);
    std::vector<Hold> holds;
    for (uint64_t at = 0; at < segment->size_bytes(); at += kChunkBytes) {
      if (auto hold = cache->Register({segment, at, kChunkBytes}); hold.ok())
        holds.push_back(*hold);
    }
    return holds.size();
  }

  absl::Time now;
  uint64_t room = UINT64_MAX;  // What the NIC really has, in chunks.
  uint64_t made = 0;
  const std::shared_ptr<uint64_t> held = std::make_shared<uint64_t>();
  std::shared_ptr<RegionCache> cache;
};

TEST_F(RegionCacheTest, OnlyTheChunksOfASliceAreRegistered) {
  Open(100);
  const SegmentRef segment = NewSegment(8);
  const Slice slice = {segment, (3 * kChunkBytes) - 10, 20};
  EXPECT_EQ(cache->FindRegistered(slice), nullptr);
  const RemoteSlice remote = Must(cache->Expose(slice)).remote;
  EXPECT_EQ(made, 2);
  EXPECT_NE(cache->FindRegistered(slice), nullptr);
  EXPECT_FALSE(cache->FindLocalKey(*segment, 0));

  const auto parts = [&](uint64_t at) {
    const auto [address, key, size_bytes] = remote.Locate(at);
    return std::tuple(address - 1000 - slice.offset_bytes, key, size_bytes);
  };
  EXPECT_EQ(parts(4), std::tuple(4, 1, 6));
  EXPECT_EQ(parts(10), std::tuple(10, 2, UINT64_MAX));
}

TEST_F(RegionCacheTest, ALoopThatDoesNotFitKeepsWhatDoes) {
  Open(10);
  const std::array loop = {NewSegment(8), NewSegment(8), NewSegment(8)};
  const auto go_round = [&] { return Use(loop[0]) + Use(loop[1]) + Use(loop[2]); };
  go_round();
  go_round();
  const uint64_t made_before = made;
  for (int round = 0; round < 5; ++round) EXPECT_EQ(go_round(), 10);
  EXPECT_EQ(made, made_before);
  EXPECT_EQ(cache->FindShortage().value().problem, Problem::kNicFull);
}

TEST_F(RegionCacheTest, ALoopThatHasEndedGivesWay) {
  Open(10);
  const SegmentRef old = NewSegment(8);
  const SegmentRef next = NewSegment(8);
  Use(old);
  Use(old);
  EXPECT_EQ(Use(next), 2);
  EXPECT_EQ(Use(next), 8);
  EXPECT_EQ(*held, 10);
}

TEST_F(RegionCacheTest, WhatIsHeldIsNeverEvicted) {  // PINNED
  Open(4);
  const SegmentRef in_use = NewSegment(4);
  Hold hold = Must(cache->Register(Slice::Of(in_use)));
  now += absl::Hours(10);
  EXPECT_EQ(Use(NewSegment(4)), 0);
  hold.reset();
  EXPECT_EQ(Use(NewSegment(4)), 4);
}

TEST_F(RegionCacheTest, ARefusalLowersTheBudgetForAWhileAndLeavesRoomForOthers) {
  Open(100);
  room = 16;
  const SegmentRef segment = NewSegment(32);
  EXPECT_EQ(Use(segment), 16);
  const SegmentRef other = NewSegment(1);
  Use(other);
  EXPECT_EQ(*held, 14);

  room = 100;
  now += absl::Minutes(10);
  EXPECT_EQ(Use(segment), 32);
}

TEST_F(RegionCacheTest, APoolIsLetInWhenTheBudgetIsSpent) {
  Open(4);
  const Hold hold = Must(cache->Register(Slice::Of(NewSegment(4))));
  const SegmentRef pool = Must(Segment::Create(Segment::kUnlisted, 2 * kChunkBytes));
  EXPECT_TRUE(Succeeds(cache->Register(Slice::Of(pool)).status()));
}

TEST_F(RegionCacheTest, ASuccessorIsRegisteredAheadOnlyIntoFreeRoom) {
  Open(6);
  const SegmentRef first = NewSegment(4);
  const SegmentRef second = NewSegment(4);
  Use(first);
  for (const auto& job : first->ListRegistrationsFor(second)) job();
  EXPECT_NE(cache->FindRegistered(Slice::Of(first)), nullptr);
  EXPECT_NE(cache->FindRegistered({second, 0, 2 * kChunkBytes}), nullptr);
  EXPECT_EQ(made, 6);
  EXPECT_FALSE(cache->FindShortage());
}

TEST_F(RegionCacheTest, ASuccessorThatIsDiscardedMeanwhileIsLeftUnregistered) {  // BOUNDED
  Open(100);
  const SegmentRef first = NewSegment(4);
  const SegmentRef second = NewSegment(4);
  Use(first);
  const Segment::Jobs jobs = first->ListRegistrationsFor(second);
  ASSERT_EQ(jobs.size(), 4);
  second->Discard();
  for (const auto& job : jobs) job();
  EXPECT_EQ(*held, 4);
}

TEST_F(RegionCacheTest, WhatAClosedPortLeftIsUnpinnedWhileOthersGoOn) {  // ALONE
  Open(100);
  const SegmentRef segment = NewSegment(1);
  Use(segment);
  bool found_meanwhile = false;
  const auto unpin = [&](const char*) {
    found_meanwhile = cache->FindLocalKey(*segment, 0).has_value();
  };
  Must(segment->Register<char>(std::make_shared<char>(),
                               [&] { return std::shared_ptr<char>(nullptr, unpin); }));
  Must(segment->Register<char>(std::make_shared<char>(), [] { return std::make_shared<char>(); }));
  EXPECT_TRUE(found_meanwhile);
}

}  // namespace
}  // namespace rdmad::test
