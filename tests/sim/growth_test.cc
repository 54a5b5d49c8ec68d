// What the catalog costs as a job grows. These count calls and bytes at two sizes.

#include <list>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/follower.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

struct Traffic {
  double calls = 0;
  double bytes = 0;
};

// Each larger job below is four times the smaller, so quadratic growth is sixteenfold.
constexpr double kLinear = 4 * 1.4;
constexpr double kConstant = 1.4;

void ExpectGrowthOfAtMost(double factor, const Traffic& small, const Traffic& large) {
  testing::Test::RecordProperty("calls", absl::StrCat(small.calls, " to ", large.calls));
  testing::Test::RecordProperty("bytes", absl::StrCat(small.bytes, " to ", large.bytes));
  EXPECT_GT(small.calls, 0);
  EXPECT_LE(large.calls, factor * small.calls);
  EXPECT_LE(large.bytes, factor * small.bytes);
}

// A trainer on the node "trainer", and readers on "n0", "n1" and so on.
class Fleet {
 public:
  explicit Fleet(int nodes) {
    cluster.network.tamper = std::bind_front(&Fleet::OnAnswer, this);
    cluster.Launch("trainer");
    for (int node = 0; node < nodes; ++node) cluster.Launch(Name(node));
    for (const std::string& node : cluster.ListRunning()) cluster.AwaitReady(node);
    trainer_.emplace(cluster, "trainer");
  }

  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet() { cluster.network.tamper = nullptr; }

  static std::string Name(int node) { return absl::StrCat("n", node); }

  static RankWeights Tiny(int rank = 0, int world_size = 1) {
    return RankWeights(SmallModel(/*rows=*/64), rank, world_size);
  }

  // What `work` has `node`, or else all nodes, exchange with the catalog's host. It leaves out the
  // empty answers that only keep a session alive.
  Traffic Count(absl::FunctionRef<void()> work, const std::string& node = "") {
    cluster.runtime.RunFor(absl::Milliseconds(500));
    counted_node_ = node;
    traffic_ = {};
    work();
    cluster.runtime.RunFor(absl::Milliseconds(500));
    return traffic_;
  }

  void Commit() {
    ASSERT_TRUE(Succeeds(trainer_->PushAndCommit(Tiny(), {.version = ++version, .keep = 1})));
  }

  void Subscribe(int node, const std::string& group, int rank, int size) {
    Reader& reader = readers_.emplace_back(cluster, Name(node));
    reader.subscription =
        Must(reader.client.Subscribe(into_, {.group = group, .rank = rank, .size = size}));
  }

  void AddPuller(int node) { readers_.emplace_back(cluster, Name(node)); }

  // Every reader installs the newest version.
  void Install() {
    for (Reader& reader : readers_) {
      const uint64_t stage = Must(
          reader.subscription ? reader.client.NextUpdate(*reader.subscription, absl::Minutes(1))
                              : reader.client.Stage(into_));
      ASSERT_EQ(Must(reader.client.Finish(stage, into_)).version(), version);
    }
  }

  // The cost of a version, after the first has introduced the readers.
  Traffic CountStep(const std::string& node = "") {
    const auto step = [this] {
      Commit();
      Install();
    };
    step();
    return Count(step, node);
  }

  SimClient& trainer() { return *trainer_; }

  SimCluster cluster{1};
  uint64_t version = 0;

 private:
  struct Reader {
    Reader(SimCluster& cluster, const std::string& node) : client(cluster, node) {}
    SimClient client;
    std::optional<uint64_t> subscription;
  };

  void OnAnswer(const wire::Request& request, const wire::Response& response) {
    const bool is_idle = request.watch().has_after() && response.changes().changes().empty();
    const bool is_catalogs =
        request.has_write() || request.has_watch() || request.has_follow() || request.has_scan();
    if (is_idle || !is_catalogs) return;
    if (!counted_node_.empty() && request.from().node() != counted_node_) return;
    ++traffic_.calls;
    traffic_.bytes += static_cast<double>(request.ByteSizeLong() + response.ByteSizeLong());
  }

  std::string counted_node_;
  Traffic traffic_;
  const RankWeights into_ = Tiny();
  std::optional<SimClient> trainer_;
  std::list<Reader> readers_;
};

constexpr int kRanksOnNode = 4;

TEST(GrowthTest, AVersionCostsAGroupTheSameForEachRank) {
  const auto measure = [](int size) {
    Fleet fleet(size / kRanksOnNode);
    for (int rank = 0; rank < size; ++rank) fleet.Subscribe(rank / kRanksOnNode, "g", rank, size);
    return fleet.CountStep();
  };
  ExpectGrowthOfAtMost(kLinear, measure(32), measure(128));
}

TEST(GrowthTest, ARankThatJoinsCostsEachNodeTheSameInAGroupOfAnySize) {
  const auto measure = [](int size) {
    Fleet fleet(size / kRanksOnNode);
    for (int rank = 1; rank < size; ++rank) fleet.Subscribe(rank / kRanksOnNode, "g", rank, size);
    return fleet.Count([&] { fleet.Subscribe(0, "g", 0, size); }, Fleet::Name(1));
  };
  ExpectGrowthOfAtMost(kConstant, measure(32), measure(128));
}

TEST(GrowthTest, AGroupCostsOtherGroupsNodesNothing) {
  const auto measure = [](int nodes) {
    Fleet fleet(nodes);
    for (int node = 0; node < nodes; ++node) {
      fleet.Subscribe(node, absl::StrCat("g", node / 2), node % 2, 2);
    }
    return fleet.CountStep();
  };
  ExpectGrowthOfAtMost(kLinear, measure(8), measure(32));
}

TEST(GrowthTest, ANodeThatPullsCostsTheSameAmongAnyNumber) {
  const auto measure = [](int nodes) {
    Fleet fleet(nodes);
    for (int node = 0; node < nodes; ++node) fleet.AddPuller(node);
    return fleet.CountStep(Fleet::Name(1));
  };
  ExpectGrowthOfAtMost(kConstant, measure(8), measure(32));
}

TEST(GrowthTest, ANodeThatDoesNotPushHearsOnlyOfTheCommit) {
  constexpr int kWorldSize = 32;
  Fleet fleet(5);
  std::list<SimClient> ranks;
  for (int rank = 0; rank < kWorldSize; ++rank)
    ranks.emplace_back(fleet.cluster, Fleet::Name(rank % 4));
  const auto step = [&] {
    uint64_t push = 0;
    ++fleet.version;
    for (int rank = 0; SimClient & client : ranks) {
      push = Must(client.Push(Fleet::Tiny(rank, kWorldSize),
                              {.version = fleet.version, .rank = rank, .world_size = kWorldSize}));
      ++rank;
    }
    ASSERT_TRUE(Succeeds(ranks.back().WaitCommitted(push)));
  };
  step();
  EXPECT_EQ(fleet.Count(step, Fleet::Name(4)).calls, 1);
}

TEST(GrowthTest, ACommitCostsTheSameForEachRank) {
  const auto measure = [](int nodes) {
    const int ranks = nodes * kRanksOnNode;
    Fleet fleet(nodes);
    fleet.cluster.network.SetLongestDelay(absl::ZeroDuration());
    std::list<SimClient> clients;
    for (int rank = 0; rank < ranks; ++rank) {
      clients.emplace_back(fleet.cluster, Fleet::Name(rank / kRanksOnNode));
    }
    const auto step = [&] {
      ++fleet.version;
      std::vector<uint64_t> pushes;
      for (int rank = 0; SimClient & client : clients) {
        const PushOptions options = {.version = fleet.version, .rank = rank, .world_size = ranks};
        pushes.push_back(Must(client.BeginPush(Fleet::Tiny(rank++, ranks), options)));
      }
      for (int rank = 0; SimClient & client : clients) {
        ASSERT_TRUE(Succeeds(client.Seal(pushes[rank++])));
      }
      ASSERT_TRUE(Succeeds(clients.back().WaitCommitted(pushes.back())));
    };
    step();
    fleet.cluster.runtime.RunFor(absl::Seconds(15));
    // Only rank 0's node hears of the parts. Each of the others hears of the record.
    return std::pair(fleet.Count(step, Fleet::Name(0)), fleet.Count(step, Fleet::Name(1)));
  };
  const auto [small_first, small_other] = measure(2);
  const auto [large_first, large_other] = measure(8);
  ExpectGrowthOfAtMost(kLinear, small_first, large_first);
  EXPECT_LE(large_other.calls, kConstant * small_other.calls);
  EXPECT_LT(large_other.bytes, large_first.bytes / 2);
}

TEST(GrowthTest, PartsThatAreSealedTogetherShareAWriteAndGoWithTheirNode) {
  constexpr int kParts = 8;
  Fleet fleet(1);
  const ModelKey model = {"default", kSimModel};
  const auto count_parts = [&] {
    const auto list = [&](Reply<std::vector<wire::Attempt>> reply) {
      fleet.cluster.node("trainer").catalog.Send(&Catalog::ListSealedAttempts, model,
                                                 std::move(reply));
    };
    return Must(fleet.cluster.Await<std::vector<wire::Attempt>>(list)).size();
  };
  const auto announce = [&] {
    for (int rank = 0; rank < kParts; ++rank) {
      wire::SealedPart part;
      part.set_id(rank + 1);
      part.set_rank(rank);
      fleet.cluster.node(Fleet::Name(0)).catalog.Send(&Catalog::Announce, model, part);
    }
  };
  EXPECT_LT(fleet.Count(announce, Fleet::Name(0)).calls, kParts / 2);
  EXPECT_EQ(count_parts(), kParts);
  fleet.cluster.Crash(Fleet::Name(0));
  fleet.cluster.runtime.RunFor(2 * kSessionLifetime);
  EXPECT_EQ(count_parts(), 0);
}

TEST(GrowthTest, ANodeHearsOfInstallsOnlyWhileItWaitsForThem) {  // BOUNDED
  Fleet fleet(8);
  for (int node = 0; node < 8; ++node) fleet.AddPuller(node);
  fleet.Commit();
  fleet.Install();
  ASSERT_TRUE(Succeeds(fleet.trainer().WaitInstalled(1, {.count = 8})));
  fleet.cluster.runtime.RunFor(absl::Seconds(15));
  fleet.Commit();
  EXPECT_EQ(fleet.Count([&] { fleet.Install(); }, "trainer").calls, 0);
  EXPECT_TRUE(Succeeds(fleet.trainer().WaitInstalled(2, {.count = 8})));
}

TEST(GrowthTest, APendingPushCostsTheSameAmongAnyNumber) {
  const auto measure = [](int pushes) {
    Fleet fleet(1);
    std::list<SimClient> clients;
    return fleet.Count([&] {
      for (int i = 0; i < pushes; ++i) {
        clients.emplace_back(fleet.cluster, Fleet::Name(0),
                             ModelKey{"", absl::StrCat("m", 100 + i)});
        Must(clients.back().Push(Fleet::Tiny(0, 2), {.version = 1, .world_size = 2}));
      }
    });
  };
  ExpectGrowthOfAtMost(kLinear, measure(20), measure(80));
}

TEST(GrowthTest, TheLargestGroupOutlastsARestartOfTheCatalog) {
  Fleet fleet(4);
  for (int rank = 0; rank < kMaxGroupSize; ++rank)
    fleet.Subscribe(rank % 4, "g", rank, kMaxGroupSize);
  fleet.Commit();
  fleet.Install();
  fleet.cluster.Start("catalog");
  fleet.Commit();
  fleet.Install();
}

TEST(GrowthTest, ATopicOfManyPagesComesWhole) {
  constexpr int kNodes = 8;
  Fleet fleet(kNodes);
  const ModelKey model = {"default", kSimModel};
  for (int node = 0; node < kNodes; ++node) {
    wire::Holding holding;
    holding.mutable_node()->set_node(Fleet::Name(node));
    holding.add_readers()->set_client(std::string(400 * kKiB, 'x'));
    fleet.cluster.node(Fleet::Name(node))
        .catalog.Send(&Catalog::SetHolding, model, holding.SerializeAsString());
  }
  fleet.cluster.runtime.RunFor(absl::Seconds(1));

  const NodeHandle& node = fleet.cluster.node("trainer");
  std::vector<size_t> sizes;
  const catalog::Follower follower(
      node.pull_service.mailbox(), node.catalog, HoldingTopic(model), /*afresh=*/true,
      [&](const TopicNews& news) { sizes.push_back(news.values.size()); });
  const auto read = [&](Reply<ModelView> reply) {
    node.catalog.Send(&Catalog::ReadHoldings, model, std::move(reply));
  };
  EXPECT_EQ(Must(fleet.cluster.Await<ModelView>(read)).holdings->size(), kNodes);
  fleet.cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_THAT(sizes, testing::ElementsAre(kNodes));
}

}  // namespace
}  // namespace rdmad::test
