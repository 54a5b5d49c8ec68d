#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/host_port.h"
#include "common/unique_fd.h"

namespace rdmad::tcp {

// All sockets here are non-blocking.

absl::StatusOr<UniqueFd> Listen(const HostPort& endpoint);
absl::StatusOr<SocketAddress> LocalAddress(int socket);

// Tries each address of `endpoint` in turn. Blocks, for at most `timeout` on each.
absl::StatusOr<UniqueFd> Connect(const HostPort& endpoint, absl::Duration timeout);

// Turns off Nagle's algorithm, and turns on keepalives to detect a peer that has vanished.
void Tune(int socket);

// Each returns how many bytes moved, which is zero when the socket is not ready.
absl::StatusOr<size_t> SendSome(int socket, std::span<const std::byte> data, bool more = false);
absl::StatusOr<size_t> SendFileSome(int socket, int file, uint64_t offset_bytes, size_t size_bytes);
absl::StatusOr<size_t> ReceiveSome(int socket, std::span<std::byte> data);

template <typename T>
std::span<std::byte> BytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace rdmad::tcp
