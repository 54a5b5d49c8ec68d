#include "daemon/config/etcd_url.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::config {
namespace {

constexpr size_t kMaxPrefixBytes = 255;

// No '=', so that no prefix lies inside a cluster's root.
bool BelongsInPrefix(char c) { return absl::ascii_isalnum(c) || absl::StrContains("/-._", c); }

}  // namespace

absl::StatusOr<EtcdUrl> EtcdUrl::Parse(absl::string_view text) {
  constexpr absl::string_view kAdvice = "The form is etcd://HOST:PORT,HOST:PORT[/PREFIX]";
  text = absl::StripPrefix(text, kScheme);
  while (absl::EndsWith(text, "/")) text.remove_suffix(1);
  const size_t slash = std::min(text.find('/'), text.size());
  EtcdUrl url;
  for (const absl::string_view item : absl::StrSplit(text.substr(0, slash), ',')) {
    const absl::StatusOr<HostPort> member = HostPort::Parse(item);
    if (!member.ok() || member->port == 0) {
      return WithAdvice(InvalidArgument("%s is not a member's address", Quote(item)), kAdvice);
    }
    url.members.push_back(*member);
  }
  if (slash < text.size()) url.prefix = std::string(text.substr(slash));
  if (url.prefix.size() > kMaxPrefixBytes || !std::ranges::all_of(url.prefix, BelongsInPrefix)) {
    return WithAdvice(InvalidArgument("the prefix %s is not up to %d letters, digits and /-._",
                                      Quote(url.prefix), kMaxPrefixBytes),
                      kAdvice);
  }
  return url;
}

std::string EtcdUrl::ToString() const {
  const auto spell = [](std::string* out, const HostPort& member) { *out += member.ToString(); };
  return absl::StrCat(kScheme, absl::StrJoin(members, ",", spell), prefix);
}

std::string EtcdUrl::RootOf(const std::string& cluster) const {
  return absl::StrCat(prefix, "/cluster=", cluster, "/");
}

}  // namespace rdmad::config
