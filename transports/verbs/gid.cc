#include "transports/verbs/gid.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace rdmad::verbs {
namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};
constexpr int kIpv4PrefixBits = 96;

// The address or mask in `address`, right-aligned.
Gid RawBytes(const sockaddr* address) {
  Gid gid;
  if (address->sa_family == AF_INET) {
    const in_addr ipv4 = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    std::memcpy(&gid.bytes[kIpv4Prefix.size()], &ipv4, sizeof(ipv4));
  } else {
    const in6_addr ipv6 = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    std::memcpy(gid.bytes.data(), &ipv6, sizeof(ipv6));
  }
  return gid;
}

}  // namespace

bool Gid::IsEmpty() const {
  // Some drivers show an empty slot as the default prefix with no interface identifier.
  return *this == Gid{} || *this == Gid{{0xFE, 0x80}};
}

bool Gid::IsIpv4() const {
  return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), bytes.begin());
}

bool Gid::IsLinkLocal() const {
  if (IsIpv4()) return bytes[12] == 169 && bytes[13] == 254;
  return bytes[0] == 0xFE && (bytes[1] & 0xC0U) == 0x80;
}

std::string Gid::ToString() const {
  std::array<char, INET6_ADDRSTRLEN> text = {};
  return IsIpv4() ? inet_ntop(AF_INET, &bytes[kIpv4Prefix.size()], text.data(), text.size())
                  : inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

SocketAddress Gid::WithPort(uint16_t port) const {
  SocketAddress address;
  if (IsIpv4()) {
    auto& ipv4 = reinterpret_cast<sockaddr_in&>(address.storage);
    ipv4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    std::memcpy(&ipv4.sin_addr, &bytes[kIpv4Prefix.size()], sizeof(ipv4.sin_addr));
  } else {
    auto& ipv6 = reinterpret_cast<sockaddr_in6&>(address.storage);
    ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    std::memcpy(&ipv6.sin6_addr, bytes.data(), sizeof(ipv6.sin6_addr));
  }
  return address;
}

std::string Gid::Subnet(int prefix_bits) const {
  Gid network = *this;
  int kept_bits = prefix_bits + (IsIpv4() ? kIpv4PrefixBits : 0);
  for (uint8_t& byte : network.bytes) {
    byte &= static_cast<uint8_t>(0xFF00U >> static_cast<unsigned>(std::clamp(kept_bits, 0, 8)));
    kept_bits -= 8;
  }
  return absl::StrCat(network.ToString(), "/", prefix_bits);
}

std::string ListGids(const std::vector<GidEntry>& table) {
  std::vector<std::string> entries;
  entries.reserve(table.size());
  for (const GidEntry& entry : table) {
    entries.push_back(
        absl::StrCat(entry.index, " (v", entry.roce_v2 ? 2 : 1, ", ", entry.gid.ToString(), ")"));
  }
  return entries.empty() ? "nothing" : ListSome(entries, 8);
}

std::vector<InterfaceAddress> ListInterfaceAddresses() {
  ifaddrs* head = nullptr;
  if (getifaddrs(&head) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(head, freeifaddrs);
  std::vector<InterfaceAddress> addresses;
  for (const ifaddrs* entry = head; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    InterfaceAddress found = {.address = RawBytes(entry->ifa_addr), .interface = entry->ifa_name};
    if (family == AF_INET) std::ranges::copy(kIpv4Prefix, found.address.bytes.begin());
    const Gid mask = RawBytes(entry->ifa_netmask);
    for (const uint8_t byte : mask.bytes) found.prefix_bits += std::popcount(byte);
    addresses.push_back(found);
  }
  return addresses;
}

std::optional<GidEntry> ChooseRoceGid(const std::vector<GidEntry>& table) {
  if (table.empty()) return std::nullopt;
  return std::ranges::max(table, {}, [](const GidEntry& entry) {
    return std::tuple(entry.prefix_bits.has_value(), !entry.gid.IsLinkLocal(), entry.roce_v2,
                      entry.gid.IsIpv4());
  });
}

}  // namespace rdmad::verbs
