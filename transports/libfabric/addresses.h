#pragma once

// The addresses that Dial and Accept exchange.
//
// EFA's provider does one handshake with a peer each time that the peer enters its address vector.
// If only one end forgot the other, that end would wait for a handshake that never comes. So the
// two ends' entries are added and removed together, as a *session*, which the holder numbers. All
// channels between two endpoints share one session.
//
// A reader does not know which holder it is dialling, so its address lists all the sessions that it
// has ended. A holder that finds its own session in the list begins a new one.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmad::libfabric {

enum class SessionNumber : uint32_t {};

// Compares two numbers from the same holder, allowing for wrap-around.
bool IsLater(SessionNumber a, SessionNumber b);

struct ReaderAddress {
  static absl::StatusOr<ReaderAddress> Decode(const std::string& bytes, size_t name_bytes);
  std::string Encode() const;

  std::string name;  // The reading endpoint's name.
  std::vector<SessionNumber> ended;
};

struct HolderAddress {
  static absl::StatusOr<HolderAddress> Decode(const std::string& bytes, size_t name_bytes);
  std::string Encode() const;

  std::string name;
  SessionNumber session = {};

  // A byte for the reader to read first (the greeting), so that the handshake is complete before
  // any real read.
  uint64_t greeting_address = 0;
  uint64_t greeting_key = 0;
};

}  // namespace rdmad::libfabric
