#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/poller.h"
#include "transports/verbs/queue_pair.h"

namespace rdmad::verbs {

inline constexpr uint8_t kRetries = 7;  // The most that verbs allows.

// A traffic class or a service level, as sent in an address. Negative if that end has no setting.
using Mark = int16_t;
inline Mark ToMark(std::optional<uint8_t> given) { return given ? Mark{*given} : Mark{-1}; }

using QueuePairs = std::vector<std::unique_ptr<QueuePair>>;

// The reader's end of a connection that is not made yet.
class Dialling {
 public:
  virtual ~Dialling() = default;

  virtual std::string address() const = 0;

  // Returns a queue pair in the RTS state for each lane, which does not prove a path. Blocks.
  virtual absl::StatusOr<QueuePairs> Connect(const std::string& holder_address,
                                             ChannelInfo& info) = 0;
};

// One port's way of connecting queue pairs. Thread-safe.
class Connector {
 public:
  virtual ~Connector() = default;

  virtual absl::StatusOr<std::unique_ptr<Dialling>> Dial(int lanes) = 0;
  virtual absl::StatusOr<Accepted> Accept(const std::string& reader_address) = 0;
};

// Connects by exchanging addresses over the control connection and calling ibv_modify_qp.
std::unique_ptr<Connector> NewDirectConnector(std::shared_ptr<const Device> device);

// Connects through rdma_cm, which iWARP requires. `poller` answers connection requests.
absl::StatusOr<std::unique_ptr<Connector>> NewCmConnector(std::shared_ptr<const Device> device,
                                                          Poller& poller);

}  // namespace rdmad::verbs
