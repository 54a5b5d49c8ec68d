#include "transports/verbs/gid.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

namespace rdmad::verbs {
namespace {

Gid Parse(const char* text) {
  Gid gid;
  EXPECT_EQ(inet_pton(AF_INET6, text, gid.bytes.data()), 1) << text;
  return gid;
}

GidEntry Entry(int index, const char* address, int version, std::optional<int> prefix_bits = 24) {
  return {index, Parse(address), version == 2, prefix_bits};
}

int Chosen(const std::vector<GidEntry>& table) { return ChooseRoceGid(table).value().index; }

TEST(GidTest, PrefersRoutableV2OverTheUsualIndexZero) {
  EXPECT_EQ(Chosen({Entry(0, "fe80::1", 1), Entry(1, "fe80::1", 2), Entry(2, "::ffff:10.0.0.1", 1),
                    Entry(3, "::ffff:10.0.0.1", 2), Entry(5, "2001:db8::1", 2)}),
            3);
  EXPECT_EQ(Chosen({Entry(1, "fe80::1", 2), Entry(3, "::ffff:169.254.0.1", 2),
                    Entry(5, "2001:db8::1", 2)}),
            5);
}

TEST(GidTest, PassesOverAddressesOfOtherNamespaces) {
  EXPECT_EQ(Chosen({Entry(3, "::ffff:10.0.0.1", 2, std::nullopt), Entry(7, "::ffff:10.0.0.9", 2)}),
            7);
}

TEST(GidTest, TakesWhatThereIs) {
  EXPECT_EQ(Chosen({Entry(0, "fe80::1", 1)}), 0);
  EXPECT_FALSE(ChooseRoceGid({}).has_value());
}

TEST(GidTest, KnowsEmptySlotsAndSubnets) {
  EXPECT_TRUE(Parse("::").IsEmpty() && Parse("fe80::").IsEmpty());
  EXPECT_FALSE(Parse("fe80::1").IsEmpty());
  EXPECT_EQ(Parse("::ffff:10.1.255.7").Subnet(20), "10.1.240.0/20");
  EXPECT_EQ(Parse("2001:db8::1").Subnet(64), "2001:db8::/64");
}

}  // namespace
}  // namespace rdmad::verbs
