#include "daemon/fabric/testimony.h"
#include "daemon/rpc/peer_caller.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

using testing::HasSubstr;

class AddressTest : public SimTest {
 protected:
  absl::Status Ping(const std::string& from, const Peer& peer) {
    const auto ask = [&](Reply<wire::Response> reply) {
      cluster.node(from).peers.Ping(peer, std::move(reply));
    };
    return cluster.Await<wire::Response>(ask).status();
  }

  bool StaysReady(const std::string& node, absl::Duration duration) {
    for (const absl::Time end = cluster.runtime.Now() + duration; cluster.runtime.Now() < end;) {
      if (!cluster.Status(node).ready()) return false;
      cluster.runtime.RunFor(absl::Milliseconds(250));
    }
    return true;
  }

  // Has `witness` say that it reached nobody.
  void Blind(const std::string& witness) {
    cluster.network.tamper = [witness](const wire::Request&, wire::Response& response) {
      if (response.called_back().node() != witness) return;
      for (auto& attempt : *response.mutable_called_back()->mutable_attempts())
        attempt.set_error("blocked");
    };
  }
};
INSTANTIATE_TEST_SUITE_P(Seeds, AddressTest, Seeds());

TEST_P(AddressTest, OnlyTheLifeThatWasMeantAnswers) {
  const wire::Process first = cluster.node("a").self;
  EXPECT_TRUE(Succeeds(Ping("b", Peer::Of(first, "a:1"))));
  EXPECT_TRUE(Fails(Ping("b", Peer::Of(first, "catalog:1")), Code::kUnavailable,
                    {"'catalog:1' is node 'catalog', not node 'a'"}));
  EXPECT_TRUE(Fails(Ping("b", Peer::Of(first, "b:1")), Code::kUnavailable,
                    {"node 'b' reached itself at 'b:1', not node 'a'"}));
  cluster.Start("a");
  EXPECT_TRUE(Fails(Ping("b", Peer::Of(first, "a:1")), Code::kNotFound, {"another life"}));
  EXPECT_TRUE(Succeeds(Ping("b", Peer{"a", "a:1"})));
}

TEST_P(AddressTest, ADeadPeerMakesNobodyUnready) {  // ALONE
  cluster.Crash("a");
  cluster.network.SetIsolated("b", true);
  EXPECT_TRUE(StaysReady("catalog", absl::Minutes(1)));
}

TEST_P(AddressTest, OneWitnessThatReachesNobodyIsOutvotedButNamed) {  // ALONE, LOUD
  Blind("b");
  EXPECT_TRUE(StaysReady("a", absl::Seconds(20)));
  EXPECT_THAT(cluster.Status("a").address_finding().message(),
              HasSubstr("node 'b' cannot reach this node at a:1"));
}

TEST_P(AddressTest, AVerdictEndsWithThePeerThatGaveIt) {
  cluster.Crash("a");
  Blind("b");
  cluster.runtime.RunFor(absl::Seconds(20));
  EXPECT_THAT(cluster.Status("catalog").waiting_for(), HasSubstr("[address-unreachable]"));
  cluster.Crash("b");
  cluster.runtime.RunFor(absl::Seconds(11));
  EXPECT_TRUE(cluster.Status("catalog").ready());
}

TEST_P(AddressTest, ChecksCostEachNodeTheSameInAClusterOfAnySize) {  // BOUNDED
  constexpr int kNodes = 24;
  for (int i = 3; i < kNodes; ++i) cluster.Launch(absl::StrCat("n", i));
  cluster.runtime.RunFor(absl::Seconds(10));
  int calls = 0;
  std::set<std::pair<std::string, std::string>> connections;
  cluster.network.tamper = [&](const wire::Request& request, wire::Response&) {
    if (!request.has_ping() && !request.has_call_back()) return;
    ++calls;
    connections.emplace(request.from().node(), request.dialled());
  };
  cluster.runtime.RunFor(absl::Minutes(1));
  cluster.network.tamper = nullptr;
  // Every 5 s, a call to each of three witnesses, and one back.
  EXPECT_GE(calls, kNodes * 11 * 6);
  EXPECT_LE(calls, kNodes * 13 * 6);
  EXPECT_LE(connections.size(), kNodes * 6);
}

wire::CalledBack Witness(const std::string& node,
                         const std::vector<std::pair<std::string, bool>>& reached) {
  wire::CalledBack answer;
  answer.set_node(node);
  for (const auto& [address, answered] : reached) {
    wire::CalledBack::Attempt& attempt = *answer.add_attempts();
    attempt.set_address(address);
    attempt.set_error(answered ? "" : "refused");
  }
  return answer;
}

TEST(TestimonyTest, ANeighbourOnTheSameMachineCannotVouchForLoopback) {
  for (const std::string address : {"127.0.0.1:1", "10.0.0.1:1"}) {
    Testimony testimony;
    testimony.Add(Witness("near", {{address, true}}));
    testimony.Add(Witness("nearer", {{address, true}}));
    testimony.Add(Witness("far", {{address, false}}));
    EXPECT_EQ(testimony.Condemns(address), address == "127.0.0.1:1");
  }
}

TEST(TestimonyTest, WhereWitnessesSawTheNodeIsTakenOnlyIfItIsBetter) {
  for (const bool direct : {true, false}) {
    Testimony testimony;
    testimony.Add(Witness("b", {{"10.0.0.1:1", direct}, {"192.0.2.1:1", true}}));
    EXPECT_EQ(testimony.Best({"10.0.0.1:1"}), direct ? "10.0.0.1:1" : "192.0.2.1:1");
  }
}

}  // namespace
}  // namespace rdmad::test
