#pragma once

#include "client/rdmactl/commands.h"
#include "client/session/connection.h"

namespace rdmad::ctl {

// Admin calls wait at most for a catalog, for the store, or for test transfers.
inline constexpr absl::Duration kAdminPatience = absl::Seconds(30);

// One call to the node's daemon, on a connection of its own.
template <typename Response>
absl::StatusOr<Response> Ask(const Arguments& arguments, const google::protobuf::Message& request,
                             absl::Duration patience = kAdminPatience) {
  RDMAD_ASSIGN_OR_RETURN(
      const auto connection,
      session::Connection::Open(session::ChooseSocket(arguments.connect.socket)));
  return connection->Call<Response>(request, patience);
}

}  // namespace rdmad::ctl
