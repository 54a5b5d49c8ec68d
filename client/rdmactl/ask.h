#pragma once

#include "client/rdmactl/commands.h"
#include "client/session/connection.h"

namespace rdmad::ctl {

// Enough for the slowest things that an admin call waits for: the catalog, the store or a probe.
inline constexpr absl::Duration kAdminPatience = absl::Seconds(30);

// Makes one call to the node's daemon, on a new connection.
template <typename Response>
absl::StatusOr<Response> Ask(const Arguments& arguments, const google::protobuf::Message& request,
                             absl::Duration patience = kAdminPatience) {
  RDMAD_ASSIGN_OR_RETURN(
      const auto connection,
      session::Connection::Open(session::ChooseSocket(arguments.connect.socket)));
  return connection->Call<Response>(request, patience);
}

}  // namespace rdmad::ctl
