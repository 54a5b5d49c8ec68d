#pragma once

// What carries SRD between modelled EFA devices. A process has one thread and one socket for all
// its queue pairs, and never waits for another process, so that a silent peer delays nobody else.

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "tests/doubles/wire.h"

namespace rdmad::doubles::efa {

using Clock = std::chrono::steady_clock;

// The device's own numbers, which libfabric passes on as provider errors.
enum class Outcome : uint8_t {
  kDone = 0,
  kBadLocalKey = 5,
  kBadRemoteKey = 7,
  kNoSuchQueuePair = 9,
  kReceiverNotReady = 10,
  kStoppedAnswering = 13,
  kNoAddressHandle = 14,
  kNeverAnswered = 15,
};

struct Place {
  Ip gid = {};
  uint32_t queue_pair = 0;

  auto operator<=>(const Place&) const = default;
};

struct Request {
  Packet packet;  // Where it comes from and, for a read, what it asks for.
  Place from, to;
  uint32_t queue_key = 0;
  bool is_read = false;
};

struct Reply {
  Outcome outcome = Outcome::kDone;
  std::string bytes;
};

// Answers a request on the wire's thread, or stays silent. efa_queues.cc defines it.
std::optional<Reply> Serve(const Request& request, const std::string& bytes);

// Sends at `start`. `done` runs on the wire's thread, with nothing if `patience` passed in silence.
void Transmit(const Request& request, std::string bytes, Clock::time_point start,
              Clock::duration patience, std::function<void(std::optional<Reply>)> done);

// The lowest number that no process has, as long as the device has one. A process that dies frees
// its numbers. Under the lock.
std::optional<uint32_t> ClaimQueuePair(const Ip& gid, uint32_t limit);
void ReleaseQueuePair(const Place& place);

// Adds to what all processes have read through a device, and returns the sum. Under the lock.
uint64_t CountReadBytes(const Ip& gid, uint64_t size_bytes);

}  // namespace rdmad::doubles::efa
