#pragma once

#include <openssl/ssl.h>

#include <cstdint>
#include <memory>

#include "common/pem.h"
#include "transports/tcp/stream.h"

namespace rdmad::tcp {

using TlsSession = Owned<SSL, SSL_free>;

// Runs `session` over `socket`. The first calls make the handshake, and move no bytes until it has
// passed. The stream takes a new key each time that it has sent `bytes_per_key`.
absl::StatusOr<std::unique_ptr<Stream>> NewTlsStream(UniqueFd socket, TlsSession session,
                                                     uint64_t bytes_per_key);

}  // namespace rdmad::tcp
