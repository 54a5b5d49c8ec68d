#include "daemon/gpu/proximity.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "tests/support/matchers.h"

namespace rdmad::gpu {
namespace {

using testing::ElementsAre;

struct Nic {
  std::string bridge;  // Empty if it has none.
  int socket = 0;
  double gbps = 400;
};

class ProximityTest : public testing::Test {
 protected:
  // GPUs "g0" and "g1" are under switches "a" and "b" of socket 0. Gives a letter for each NIC: its
  // GPU's group, "s" for storage, or "-".
  std::string RolesOf(const std::vector<Nic>& nics) {
    PciTopology topology = {{{"g0", {0, 0, {"a"}}}, {"g1", {0, 1, {"b"}}}}, {"g0", "g1"}};
    for (const Nic& nic : nics) {
      const std::string name = absl::StrCat("n", ports.size());
      ports.push_back({.name = name, .rdma = true, .rated_gbps = nic.gbps, .pci_address = name});
      topology.devices[name] = {nic.socket, -1, {nic.bridge}};
    }
    proximity.emplace([topology] { return topology; }).Load();
    std::vector<const PortInfo*> open;
    open.reserve(ports.size());
    for (const PortInfo& port : ports) open.push_back(&port);
    std::string letters;
    for (const auto& [group, is_for_storage] : proximity->SetPorts(open)) {
      letters += is_for_storage ? "s" : group == 0 ? "-" : absl::StrCat(group);
    }
    return letters;
  }

  std::vector<PortInfo> ports;
  std::optional<Proximity> proximity;
};

TEST_F(ProximityTest, AnOddPortOutIsForStorage) {
  EXPECT_EQ(RolesOf({{"a"}, {"b"}, {"c"}}), "12s");
  EXPECT_THAT(proximity->PortsBeside("g1"), ElementsAre("n1"));
  EXPECT_FALSE(proximity->IsFar("g0", ports[0]));
  EXPECT_TRUE(proximity->IsFar("g0", ports[1]));
}

TEST_F(ProximityTest, SoIsASlowerPortUnderTheSameSwitch) {
  EXPECT_EQ(RolesOf({{"a"}, {"a", 0, 200}}), "1s");
}

TEST_F(ProximityTest, ManyLikePortsAndFewGpusAreAllForWeights) {
  EXPECT_EQ(RolesOf({{"a"}, {"c"}, {"d", 1}}), "1--");
}

TEST_F(ProximityTest, WithNoPortUnderASwitchTheSocketCounts) {
  EXPECT_EQ(RolesOf({{"c"}, {"d", 1}, {"a", 0, 25}}), "2-s");
  EXPECT_FALSE(proximity->IsFar("g0", ports[0]));
  EXPECT_TRUE(proximity->IsFar("g0", ports[1]));
}

class NcclFileTest : public testing::Test {
 protected:
  ~NcclFileTest() override { std::filesystem::remove(path); }

  absl::Status Add(const std::string& text) {
    std::ofstream(path) << text;
    return topology.AddSwitchesFrom(path);
  }

  const std::string path = absl::StrCat(testing::TempDir(), "topology-", getpid(), ".xml");
  PciTopology topology = {{{"0001:00:00.0", {0, 0}},
                           {"0002:00:00.0", {0, 1, {"0000:45:00.0"}}},
                           {"010a:00:00.0", {0, 2}},
                           {"010b:00:00.0", {0, 3}}}};
};

TEST_F(NcclFileTest, ItNamesDevicesOrTheSwitchesAboveThem) {
  EXPECT_TRUE(test::Succeeds(Add(
      "\xEF\xBB\xBF<!-- A comment. -->\r\n<system version='1'><cpu numaid='0'>\r\n"
      "<pci busid='ffff:ff:01.0'><pci busid='0001:00:00.0'/><pci busid='010A:00:00.0'/></pci>"
      "<pci busid='0000:45:00.0'><pci busid='ffff:ff:02.0'><pci busid='010b:00:00.0'/></pci></pci>"
      "</cpu></system>")));
  EXPECT_EQ(topology.Between("0001:00:00.0", "010a:00:00.0"), PciDistance::kSameSwitch);
  EXPECT_EQ(topology.Between("0002:00:00.0", "010b:00:00.0"), PciDistance::kSameSwitch);
  EXPECT_EQ(topology.Between("0001:00:00.0", "010b:00:00.0"), PciDistance::kSameSocket);
}

TEST_F(NcclFileTest, OneThatIsBrokenOrForAnotherMachineIsAnError) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(test::Fails(Add("<system><cpu>"), kInvalid, {"cannot read", path}));
  EXPECT_TRUE(test::Fails(Add("<system><cpu><pci busid='0000:99:00.0'/></cpu></system>"), kInvalid,
                          {"names none of this machine's devices"}));
}

}  // namespace
}  // namespace rdmad::gpu
