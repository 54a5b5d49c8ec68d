#pragma once

// What Dial and Accept send each other.
//
// EFA's provider shakes hands with a peer once for each time that the peer enters its address
// vector. If only one end forgot the other, it would wait for a handshake that never comes. So the
// two entries live and die together, as a *session*, which the holder numbers. All channels between
// two endpoints share it. A reader does not know whom it dials, so it names all the sessions that
// it has ended, and a holder that finds its own among them begins a new one.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmad::libfabric {

enum class SessionNumber : uint32_t {};

// Of two numbers from the same holder.
bool IsLater(SessionNumber a, SessionNumber b);

struct ReaderAddress {
  static absl::StatusOr<ReaderAddress> Decode(const std::string& bytes, size_t name_bytes);
  std::string Encode() const;

  std::string name;  // The endpoint's.
  std::vector<SessionNumber> ended;
};

struct HolderAddress {
  static absl::StatusOr<HolderAddress> Decode(const std::string& bytes, size_t name_bytes);
  std::string Encode() const;

  std::string name;
  SessionNumber session = {};

  // A byte to read first, so that the handshake is over before any read that matters.
  uint64_t greeting_address = 0;
  uint64_t greeting_key = 0;
};

}  // namespace rdmad::libfabric
