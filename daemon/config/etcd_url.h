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

  // What all of a cluster's keys start with. It ends in a slash, and starts no other cluster's.
  std::string RootOf(const std::string& cluster) const;
};

}  // namespace rdmad::config
