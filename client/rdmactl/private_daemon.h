#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "client/session/connection.h"

namespace rdmad::ctl {

// A temporary rdmad that answers `doctor` and `bench` on a node where none runs. So the verdict
// comes from the daemon's own code, and rdmactl loads no RDMA library.
class PrivateDaemon {
 public:
  // The daemon takes its settings from the RDMAD_* variables, and from the file `config` if given.
  static absl::StatusOr<std::unique_ptr<PrivateDaemon>> Start(const std::string& config);

  PrivateDaemon() = default;
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  ~PrivateDaemon();

  const std::shared_ptr<session::Connection>& connection() const { return connection_; }

 private:
  absl::Status Spawn(const std::string& socket, const std::string& config);
  absl::Status Connect(const std::string& socket);
  bool HasEnded();

  pid_t process_ = -1;
  UniqueFd errors_;
  std::shared_ptr<session::Connection> connection_;
};

}  // namespace rdmad::ctl
