// Once its queues have grown, the verbs transport reads without touching the heap.

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <thread>

#include "common/units.h"
#include "tests/transports/heap_count.h"
#include "tests/transports/instant_reader.h"

namespace rdmad::test {
namespace {

TEST(HeapCountTest, SeesAnotherThreadsAllocations) {
  uint64_t counted = 0;
  std::string text;
  std::thread([&] {
    const uint64_t before = CountAllocations();
    text.resize(kKiB);
    counted = CountAllocations() - before;
  }).join();
  EXPECT_EQ(counted, 1);
}

void ExpectNoAllocation(InstantReader::Shape shape, uint64_t requests_per_read) {
  constexpr uint64_t kReads = 5000;
  const InstantReader::Cost cost = InstantReader(shape).Read(kReads);
  EXPECT_EQ(cost.allocations, 0);
  EXPECT_EQ(cost.requests, kReads * requests_per_read);
  EXPECT_EQ(cost.bytes, kReads * shape.read_bytes);
}

TEST(VerbsAllocationTest, NoneForReadsThatOverfillTheQueuePair) {
  ExpectNoAllocation({.read_bytes = 2 * kMiB, .reads_in_flight = 128}, 8);
}

TEST(VerbsAllocationTest, NoneForOneSmallReadAtATime) {
  ExpectNoAllocation({.read_bytes = 4 * kKiB, .reads_in_flight = 1}, 1);
}

TEST(VerbsAllocationTest, NoneOverSeveralLanes) {
  ExpectNoAllocation({.read_bytes = 300 * kKiB, .reads_in_flight = 100, .lanes = kMaxLanes}, 2);
}

}  // namespace
}  // namespace rdmad::test
