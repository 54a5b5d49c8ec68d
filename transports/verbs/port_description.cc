#include "transports/verbs/port_description.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/units.h"

namespace rdmad::verbs {
namespace {

constexpr int kInfiniBandPrefixBits = 64;
// Switches and bonds hash each flow onto one link, and flows that collide share its bandwidth. A
// second flow for each link softens such collisions.
constexpr int kRoceLanesPerLink = 2;

// A device whose largest region is smaller than this gets the kRegistrationSplit finding.
constexpr uint64_t kRoomyRegionBytes = 256 * kGiB;

void SetAddress(const Gid& address, std::optional<int> prefix_bits, const std::string& interface,
                PortInfo& info) {
  if (prefix_bits) info.subnet = address.Subnet(*prefix_bits);
  info.address = absl::StrCat(address.ToString(), interface.empty() ? "" : " on ", interface);
}

// Returns the bond's total speed. `port_gbps`, the port's own rating, covers only one member.
double RateBond(const Bond& bond, double port_gbps) {
  double sum = 0;
  for (const Bond::Member& member : bond.members) {
    if (member.up) sum += member.gbps > 0 ? member.gbps : port_gbps;
  }
  return bond.one_at_a_time || port_gbps == 0 || sum == 0 ? port_gbps : sum;
}

void DescribeBond(const Bond& bond, PortInfo& info) {
  const auto state = [](std::string* text, const Bond::Member& member) {
    absl::StrAppend(text, member.name, member.up ? " is up" : " is down");
  };
  if (!bond.one_at_a_time) {
    info.lanes = std::min(kMaxLanes, kRoceLanesPerLink * static_cast<int>(bond.members.size()));
  }
  info.rated_gbps = RateBond(bond, info.rated_gbps);
  const bool whole = std::ranges::all_of(bond.members, &Bond::Member::up);
  info.findings.push_back(
      {whole ? Problem::kBond : Problem::kBondDegraded,
       absl::StrCat(bond.name, " is a bond: ", absl::StrJoin(bond.members, ", ", state))});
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
  info.lanes = kRoceLanesPerLink;
  if (const std::optional<Bond> bond = FindBond(chosen.interface)) DescribeBond(*bond, info);
}

template <typename T>
std::string Explain(const std::string& in_force, const Tuned<T>& setting) {
  return absl::StrCat(in_force, setting.value ? ", from " + setting.origin : ", by default");
}

// Describes a traffic class or a service level. If it is not set, the peer's applies.
std::string ExplainMark(const Tuned<uint8_t>& setting) {
  return Explain(setting.value ? std::to_string(*setting.value) : "the peer's or 0", setting);
}

// Records each setting's value and origin, except for settings that the link layer does not have.
void DescribeTuning(const Device& device, PortInfo& info) {
  const Tuning& tuning = device.settings.tuning;
  if (!device.is_infiniband()) info.facts["traffic_class"] = ExplainMark(tuning.traffic_class);
  if (!device.is_iwarp()) {
    info.facts["service_level"] =
        device.listener == nullptr ? ExplainMark(tuning.service_level) : "chosen by rdma_cm";
  }
  if (device.is_infiniband()) {
    info.facts["pkey"] = Explain(ListKeys(KeysOf(device.partitions)),
                                 tuning.pkey.value ? tuning.pkey : tuning.pkey_index);
  }
  info.lanes = tuning.queue_pairs.value.value_or(info.lanes);
  info.facts["queue_pairs"] = Explain(std::to_string(info.lanes), tuning.queue_pairs);
  info.facts["relaxed_ordering"] =
      device.library->knows_relaxed_ordering
          ? Explain(device.relaxes_ordering() ? "on" : "off", tuning.relaxed_ordering)
          : "off, since libibverbs is too old for it";
  info.findings.insert(info.findings.end(), tuning.findings.begin(), tuning.findings.end());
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
  DescribeTuning(device, info);
  if (device.limits.max_mr_size < kRoomyRegionBytes) {
    info.findings.push_back({Problem::kRegistrationSplit,
                             absl::StrCat("it registers at most ",
                                          FormatBytes(device.limits.max_mr_size), " at once")});
  }
}

}  // namespace rdmad::verbs
