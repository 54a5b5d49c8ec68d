#include "transports/ring_queue.h"

#include <gtest/gtest.h>

#include <deque>
#include <memory>
#include <utility>

namespace rdmad::test {
namespace {

TEST(RingQueueTest, KeepsItsOrderWhenItGrowsWhileWrappedAround) {
  RingQueue<int> ring;
  std::deque<int> reference;
  for (int value = 0; value < 300; ++value) {
    ring.Push(value);
    reference.push_back(value);
    if (value % 3 == 2) {
      ASSERT_EQ(ring.front(), reference.front());
      ASSERT_EQ(ring.Pop(), reference.front());
      reference.pop_front();
    }
    ASSERT_EQ(ring.size(), reference.size());
    for (size_t i = 0; i < reference.size(); ++i) ASSERT_EQ(ring[i], reference[i]);
  }
}

TEST(RingQueueTest, HoldsNothingOfWhatWasPopped) {  // PINNED
  const auto pinned = std::make_shared<int>();
  RingQueue<std::shared_ptr<int>> ring;
  ring.Push(pinned);
  EXPECT_EQ(pinned.use_count(), 2);
  ring.Pop();
  EXPECT_TRUE(ring.empty());
  EXPECT_EQ(pinned.use_count(), 1);
}

}  // namespace
}  // namespace rdmad::test
