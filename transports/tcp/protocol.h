#pragma once

// The data port's protocol. A reader sends Requests, as many as it likes without waiting. The
// holder answers each in order with a Response and, if granted, exactly the bytes asked for.
// Anything else closes the connection. Where the port encrypts, all of this goes inside TLS.

#include <cstdint>

namespace rdmad::tcp {

inline constexpr uint64_t kRequestMagic = 0x3276'6461'6d64'7200;  // "\0rdmadv2"

struct Request {
  uint64_t magic = kRequestMagic;
  uint64_t address = 0;  // With `key`, 128 random bits that name one grant.
  uint64_t key = 0;
  uint64_t start_bytes = 0;
  uint64_t size_bytes = 0;
};

enum class Response : uint64_t {
  kGranted = 0x6465'746e'6172'6700,
  kRefused = 0x6465'7375'6665'7200,
};

// What a holder's Accept returns. `address` and `key` name an empty grant, the greeting. Each
// stream requests it first, which proves to the holder that the reader came through the control
// port.
struct HolderAddress {
  uint64_t port = 0;
  uint64_t address = 0;
  uint64_t key = 0;
};

}  // namespace rdmad::tcp
