#include "daemon/fabric/pairing.h"

#include <gmock/gmock.h>

#include <functional>

#include "absl/strings/str_cat.h"
#include "daemon/fabric/crossings.h"
#include "tests/support/daemon_names.h"

namespace rdmad {
namespace {

using testing::ElementsAre;
using testing::Pair;

struct Spec {
  std::string name;
  std::string subnet;
  double gbps = 400;
  std::string link_layer = "RoCE v2";
};

// These on verbs, and then TCP.
wire::Ports Node(const std::vector<Spec>& specs) {
  wire::Ports ports;
  for (const Spec& spec : specs) {
    WirePort& port = *ports.add_ports();
    port.set_transport("verbs");
    port.set_name(spec.name);
    port.set_subnet(spec.subnet);
    port.set_rated_gbps(spec.gbps);
    port.set_link_layer(spec.link_layer);
  }
  WirePort& tcp = *ports.add_ports();
  tcp.set_transport("tcp");
  tcp.set_name("tcp");
  return ports;
}

wire::Ports Many(int count) {
  std::vector<Spec> specs(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) specs[i].name = absl::StrCat(i);
  return Node(specs);
}

class PairingTest : public testing::Test {
 protected:
  using Works = std::function<bool(const PortPair&)>;

  static bool All(const PortPair& /*pair*/) { return true; }
  static bool OnlyTcp(const PortPair& pair) { return pair.ours.name() == "tcp"; }

  // Returns the rails, and leaves the size of each round in `rounds`.
  std::vector<PortNames> Search(const wire::Ports& ours, const wire::Ports& theirs,
                                const Works& works) {
    rounds.clear();
    pairing.BeginSearch(ours, theirs);
    for (auto round = pairing.NextRound(now); !round.empty(); round = pairing.NextRound(now)) {
      rounds.push_back(round.size());
      for (const PortPair& pair : round) {
        tried.insert(pair.names());
        works(pair) ? pairing.OnPassed(pair)
                    : pairing.OnFailed(pair.names(), {.message = "no"}, now);
      }
    }
    std::vector<PortNames> rails;
    for (const PortPair* rail : pairing.BestRails()) rails.push_back(rail->names());
    return rails;
  }

  Pairing pairing;
  absl::Time now;
  std::vector<size_t> rounds;
  std::set<PortNames> tried;
};

TEST_F(PairingTest, SubnetsDecideAndNamesDoNot) {
  EXPECT_THAT(Search(Node({{"a", "1"}, {"b", "2"}}), Node({{"a", "2"}, {"b", "1"}}), All),
              ElementsAre(Pair("a", "b"), Pair("b", "a")));
  EXPECT_THAT(rounds, ElementsAre(2));
  EXPECT_FALSE(pairing.CouldBeBetter());
}

TEST_F(PairingTest, RailsThatOnlyAProbeCanTellApartAreFoundInASecondRound) {
  const auto shifted = [](const PortPair& pair) {
    return (std::stoi(pair.ours.name()) + 3) % 8 == std::stoi(pair.theirs.name());
  };
  EXPECT_EQ(Search(Many(8), Many(8), shifted).size(), 8);
  EXPECT_THAT(rounds, ElementsAre(8, 56));
}

TEST_F(PairingTest, UnlikeLinkLayersAreNeverTried) {
  EXPECT_THAT(Search(Node({{"a", "1"}}), Node({{"a", "1", 400, "InfiniBand"}}), All),
              ElementsAre(Pair("tcp", "tcp")));
  EXPECT_EQ(tried.size(), 1);
}

TEST_F(PairingTest, ASlowPortServesOnlyWhileNoFastOneDoes) {
  const wire::Ports node = Node({{"slow", "0", 25}, {"fast", "1"}});
  const auto only_slow = [](const PortPair& pair) {
    return pair.names() == PortNames("slow", "slow");
  };
  EXPECT_THAT(Search(node, node, only_slow), ElementsAre(Pair("slow", "slow")));
  now += absl::Minutes(1);
  EXPECT_THAT(Search(node, node, All), ElementsAre(Pair("fast", "fast")));
  EXPECT_FALSE(pairing.IsRail({"slow", "slow"}));
}

TEST_F(PairingTest, AFastPortWithASlowPartnerKeepsLooking) {
  const wire::Ports ours = Node({{"fast", "1"}});
  EXPECT_THAT(Search(ours, Node({{"slow", "0", 25}}), All), ElementsAre(Pair("fast", "slow")));
  EXPECT_TRUE(pairing.CouldBeBetter());
  EXPECT_THAT(Search(ours, Node({{"slow", "0", 25}, {"fast", "1"}}), All),
              ElementsAre(Pair("fast", "fast")));
}

TEST_F(PairingTest, NodesWithUnequalCountsUseEveryPortAlike) {
  const auto count_uses = [](const std::vector<PortNames>& rails, auto side) {
    std::map<std::string, int> uses;
    for (const PortNames& rail : rails) ++uses[rail.*side];
    return uses;
  };
  const std::vector<PortNames> reading = Search(Many(8), Many(2), All);
  EXPECT_THAT(count_uses(reading, &PortNames::second), ElementsAre(Pair("0", 4), Pair("1", 4)));
  EXPECT_EQ(count_uses(reading, &PortNames::first).size(), 8);
  EXPECT_THAT(rounds, ElementsAre(8));
  EXPECT_FALSE(pairing.CouldBeBetter());

  pairing = {};
  const std::vector<PortNames> serving = Search(Many(2), Many(8), All);
  EXPECT_THAT(count_uses(serving, &PortNames::first), ElementsAre(Pair("0", 4), Pair("1", 4)));
  EXPECT_EQ(count_uses(serving, &PortNames::second).size(), 8);
}

TEST_F(PairingTest, APortSharesOnlyUntilItsOwnPartnerIsBack) {
  wire::Ports one_down = Many(2);
  one_down.mutable_ports(1)->mutable_obstacle()->set_code("port-down");
  EXPECT_THAT(Search(Many(2), one_down, All), ElementsAre(Pair("0", "0"), Pair("1", "0")));
  EXPECT_TRUE(pairing.CouldBeBetter());
  EXPECT_THAT(Search(Many(2), Many(2), All), ElementsAre(Pair("0", "0"), Pair("1", "1")));
  EXPECT_FALSE(pairing.CouldBeBetter());
}

TEST_F(PairingTest, OrUntilAPairThatFailedWorks) {
  const auto all_but_one = [](const PortPair& pair) { return pair.names() != PortNames("1", "1"); };
  EXPECT_EQ(Search(Many(2), Many(2), all_but_one).size(), 3);
  EXPECT_TRUE(pairing.CouldBeBetter());
  now += absl::Minutes(1);
  EXPECT_THAT(Search(Many(2), Many(2), All), ElementsAre(Pair("0", "0"), Pair("1", "1")));
  EXPECT_FALSE(pairing.CouldBeBetter());
}

TEST_F(PairingTest, NoPartnerIsSharedAcrossSubnetsWithoutSignOfARouter) {
  EXPECT_THAT(Search(Node({{"a", "1"}, {"b", "2"}}), Node({{"a", "1"}}), All),
              ElementsAre(Pair("a", "a")));
  EXPECT_EQ(tried.size(), 1);
}

TEST_F(PairingTest, AStoragePortServesOnlyWhileNoOtherDoes) {
  wire::Ports node = Node({{"storage", "0"}, {"fabric", "1", 200}});
  node.mutable_ports(0)->set_is_for_storage(true);
  const auto only_storage = [](const PortPair& pair) { return pair.ours.name() == "storage"; };
  EXPECT_EQ(Search(node, node, only_storage).front().first, "storage");
  EXPECT_TRUE(pairing.CouldBeBetter());
  now += absl::Minutes(1);
  EXPECT_THAT(Search(node, node, All), ElementsAre(Pair("fabric", "fabric")));
  EXPECT_FALSE(pairing.CouldBeBetter());
}

TEST_F(PairingTest, ASearchIsBoundedAndLaterOnesCoverTheRest) {  // BOUNDED
  EXPECT_THAT(Search(Many(32), Many(32), OnlyTcp), ElementsAre(Pair("tcp", "tcp")));
  EXPECT_THAT(rounds, ElementsAre(32, 64, 1));
  for (int search = 0; search < 16; ++search) {
    now += absl::Minutes(3);
    Search(Many(32), Many(32), OnlyTcp);
  }
  EXPECT_EQ(tried.size(), (32 * 32) + 1);
}

TEST_F(PairingTest, ARailThatKeepsFailingIsAvoidedForLongerEachTime) {
  const wire::Ports node = Many(1);
  Search(node, node, All);
  for (const int seconds : {5, 10, 20}) {
    pairing.OnFailed({"0", "0"}, {.message = "cut"}, now);
    now += absl::Seconds(seconds - 1);
    EXPECT_THAT(Search(node, node, All), ElementsAre(Pair("tcp", "tcp")));
    EXPECT_TRUE(pairing.CouldBeBetter());
    now += absl::Seconds(1);
    EXPECT_THAT(Search(node, node, All), ElementsAre(Pair("0", "0")));
    EXPECT_EQ(pairing.LastFailure({"0", "0"}), nullptr);
  }
}

TEST_F(PairingTest, WhenEverythingHasFailedLatelyTheHumblestIsTriedFirst) {
  EXPECT_THAT(Search(Many(2), Many(2), [](const PortPair&) { return false; }), ElementsAre());
  EXPECT_THAT(Search(Many(2), Many(2), All), ElementsAre(Pair("tcp", "tcp")));
}

class CrossingsTest : public PairingTest {
 protected:
  CrossingsTest() {
    wire::Ports node = Many(8);
    for (int i = 0; i < 8; ++i) node.mutable_ports(i)->set_gpu_group(1 + (i / 2));
    Search(node, node, All);
  }

  std::vector<PortPair> NextRound() { return crossings.NextRound(pairing, {"0", "1"}, now); }

  fabric::Crossings crossings;
};

TEST_F(CrossingsTest, OnceOnePassesTheGpusPortsAreJoinedToAllOfThePeers) {
  const std::vector<PortPair> scouts = NextRound();
  ASSERT_EQ(scouts.size(), 1);
  EXPECT_THAT(NextRound(), testing::IsEmpty());
  crossings.OnPassed(scouts.front());
  for (const PortPair& pair : NextRound()) crossings.OnPassed(pair);

  std::map<std::string, int> ours;
  std::vector<std::string> theirs;
  for (const PortPair* rail : crossings.Rails()) {
    ++ours[rail->ours.name()];
    theirs.push_back(rail->theirs.name());
  }
  EXPECT_THAT(ours, ElementsAre(Pair("0", 3), Pair("1", 3)));
  EXPECT_THAT(theirs, testing::UnorderedElementsAre("2", "3", "4", "5", "6", "7"));
  EXPECT_THAT(NextRound(), testing::IsEmpty());
}

TEST_F(CrossingsTest, RailsThatAreKeptApartAreSeldomTriedAndWaitedForOnce) {  // BOUNDED
  int trials = 0;
  int awaited = 0;
  for (const absl::Time end = now + absl::Hours(2); now < end; now += absl::Seconds(1)) {
    for (const PortPair& pair : NextRound()) {
      ++trials;
      awaited += crossings.IsLikely(pair.names()) ? 1 : 0;
      crossings.OnFailed(pair.names(), now);
    }
  }
  EXPECT_EQ(awaited, 1);
  EXPECT_THAT(trials, testing::AllOf(testing::Ge(4), testing::Le(12)));
}

}  // namespace
}  // namespace rdmad
