#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace rdmad {

// One packet on a SOCK_SEQPACKET Unix socket: 1 byte to 64 KiB, and perhaps a descriptor.
struct DescriptorMessage {
  std::string payload;
  UniqueFd descriptor;
};

// Never blocks: a peer that lets its queue fill up is an error.
absl::Status SendMessage(int socket, const DescriptorMessage& message);

// Returns nothing if no packet is waiting, and an error if the peer has gone.
absl::StatusOr<std::optional<DescriptorMessage>> ReceiveMessage(int socket);

}  // namespace rdmad
