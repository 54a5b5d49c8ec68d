#pragma once

#include <openssl/ssl.h>

#include <cstdint>
#include <memory>

#include "common/pem.h"
#include "transports/tcp/stream.h"

namespace rdmad::tcp {

using TlsSession = Owned<SSL, SSL_free>;

// Runs `session` over `socket`. The first calls do the handshake, and move no data until it has
// succeeded. The stream updates its key after every `bytes_per_key` bytes sent.
absl::StatusOr<std::unique_ptr<Stream>> NewTlsStream(UniqueFd socket, TlsSession session,
                                                     uint64_t bytes_per_key);

}  // namespace rdmad::tcp
