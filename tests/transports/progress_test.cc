#include "transports/libfabric/progress.h"

#include <gtest/gtest.h>

#include <atomic>

namespace rdmad::libfabric {
namespace {

TEST(Progress, AnIdleChannelTakesNoMoreSteps) {
  struct Counter final : Poller::Source {
    int fd() const override { return -1; }
    Poller::Next Step() override {
      ++steps;
      return Poller::Next::kTick;
    }
    std::atomic<int> steps = 0;
  };
  const auto endpoint = std::make_shared<Counter>();
  const auto channel = std::make_shared<Counter>();
  Progress progress;
  progress.Start({endpoint});
  progress.Wake(channel);
  while (channel->steps == 0) std::this_thread::yield();
  for (const int before = endpoint->steps; endpoint->steps < before + 100;)
    std::this_thread::yield();
  EXPECT_EQ(channel->steps, 1);
}

}  // namespace
}  // namespace rdmad::libfabric
