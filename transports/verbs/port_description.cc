#include "transports/verbs/port_description.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/units.h"

namespace rdmad::verbs {
namespace {

constexpr int kInfiniBandPrefixBits = 64;
constexpr int kLanesPerBondMember = 2;  // Flows are hashed, and can land on the same member.
constexpr uint64_t kRoomyRegionBytes = 256 * kGiB;

void SetAddress(const Gid& address, std::optional<int> prefix_bits, const std::string& interface,
                PortInfo& info) {
  if (prefix_bits) info.subnet = address.Subnet(*prefix_bits);
  info.address = absl::StrCat(address.ToString(), interface.empty() ? "" : " on ", interface);
}

void DescribeBond(const std::string& interface, PortInfo& info) {
  const std::vector<BondMember> members = ListBondMembers(interface);
  if (members.empty()) return;
  const auto state = [](std::string* text, const BondMember& member) {
    absl::StrAppend(text, member.name, member.up ? " is up" : " is down");
  };
  info.lanes = std::min(kMaxLanes, kLanesPerBondMember * static_cast<int>(members.size()));
  info.findings.push_back(
      {std::ranges::all_of(members, &BondMember::up) ? Problem::kBond : Problem::kBondDegraded,
       absl::StrCat(interface, " is a bond: ", absl::StrJoin(members, ", ", state))});
}

void DescribeRoce(const GidEntry& chosen, const std::vector<GidEntry>& table, PortInfo& info) {
  info.link_layer = chosen.roce_v2 ? "RoCE v2" : "RoCE v1";
  SetAddress(chosen.gid, chosen.prefix_bits, chosen.interface, info);
  info.detail = absl::StrFormat("%s, GID %d (%s)", info.link_layer, chosen.index, info.address);
  if (chosen.gid.IsLinkLocal() || !chosen.roce_v2) {
    info.findings.push_back({Problem::kGidLinkLocal, "it uses " + info.detail});
  }
  if (!table.empty() && std::cmp_not_equal(table.back().index + 1, table.size())) {
    info.findings.push_back(
        {Problem::kGidTableSparse, "its GID table has holes, and holds only " + ListGids(table)});
  }
  DescribeBond(chosen.interface, info);
}

}  // namespace

void DescribePort(const Device& device, const NicFamily& family, const std::vector<GidEntry>& table,
                  PortInfo& info) {
  if (device.is_iwarp()) {
    info.link_layer = info.detail = "iWARP";
    info.findings.push_back({Problem::kIwarp, "it is in iWARP mode"});
  } else if (device.is_roce()) {
    DescribeRoce(device.gid, table, info);
  } else {
    info.link_layer = "InfiniBand";
    info.subnet = device.gid.gid.Subnet(kInfiniBandPrefixBits);
    info.address = absl::StrCat("LID ", device.port.lid);
    info.detail = "InfiniBand, " + info.address;
  }
  if (device.listener != nullptr) {
    const InterfaceAddress& own = device.cm_address;
    SetAddress(own.address, own.prefix_bits, own.interface, info);
    if (!device.is_iwarp()) info.link_layer += " through rdma_cm";
    absl::StrAppend(&info.detail, ", rdma_cm at ", info.address);
  }
  absl::StrAppend(&info.detail, ", MTU ", MtuBytes(device.port.active_mtu));
  if (info.rated_gbps > 0) absl::StrAppend(&info.detail, ", ", info.rated_gbps, " Gb/s");
  if (family.is_known) info.detail = absl::StrCat(family.name, " ", info.detail);
  if (device.limits.max_mr_size < kRoomyRegionBytes) {
    info.findings.push_back({Problem::kRegistrationSplit,
                             absl::StrCat("it registers at most ",
                                          FormatBytes(device.limits.max_mr_size), " at once")});
  }
}

}  // namespace rdmad::verbs
