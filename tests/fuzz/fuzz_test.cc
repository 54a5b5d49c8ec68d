// Every fuzz target, briefly and without libFuzzer: its seeds, and some blind changes to them.
#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/targets.h"

namespace rdmad::test {
namespace {

constexpr int kMutants = 200;

class FuzzTest : public testing::TestWithParam<FuzzTarget> {};

TEST_P(FuzzTest, SurvivesItsSeedsAndTheirMutants) {  // ALONE
  const std::vector<std::string> seeds = GetParam().seeds();
  ASSERT_FALSE(seeds.empty());
  for (const std::string& seed : seeds) GetParam().run(seed);
  std::mt19937 random(seeds.size());
  for (int i = 0; i < kMutants; ++i) {
    std::string input = seeds[random() % seeds.size()];
    if (!input.empty()) input[random() % input.size()] = static_cast<char>(random());
    if (i % 8 == 0) input.resize(random() % (input.size() + 1));
    GetParam().run(input);
  }
}

INSTANTIATE_TEST_SUITE_P(All, FuzzTest, testing::ValuesIn(ListFuzzTargets()),
                         [](const auto& target) { return target.param.name; });

}  // namespace
}  // namespace rdmad::test
