#pragma once

#include <string>
#include <vector>

#include "common/host_port.h"

namespace rdmad::config {

// "etcd://HOST:PORT,HOST:PORT[/PREFIX]".
struct EtcdUrl {
  static constexpr absl::string_view kScheme = "etcd://";

  std::vector<HostPort> members;  // At least one.
  std::string prefix = "/rdmad";

  static absl::StatusOr<EtcdUrl> Parse(absl::string_view text);
  std::string ToString() const;

  // The prefix of all of a cluster's keys. It ends in a slash, and is never a prefix of another
  // cluster's root.
  std::string RootOf(const std::string& cluster) const;
};

}  // namespace rdmad::config
