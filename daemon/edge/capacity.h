#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/poller.h"
#include "daemon/api/node_handle.h"

namespace rdmad::edge {

// Decides whether there is room for another client. While the daemon is full of clients, or short
// of descriptors, this keeps the node not ready, and it logs when the shortage begins and ends.
//
// Give it to a poller, whose ticks drive it, and use it only on that poller's thread.
class Capacity final : public Poller::Source {
 public:
  // A client's place, which is free again when the last copy has gone.
  using Seat = std::shared_ptr<const void>;

  explicit Capacity(const api::NodeHandle& node);

  // RESOURCE_EXHAUSTED names the limit.
  absl::StatusOr<Seat> TakeSeat();

  int fd() const override { return -1; }
  Poller::Next Step() override;

 private:
  absl::Status CheckSeats() const;
  void Review();

  const api::NodeHandle& node_;
  const Seat seats_ = std::make_shared<char>();
  std::string shortage_;                  // As the node was last told.
  std::optional<absl::Time> last_short_;  // Set until the shortage's end has been logged.
};

// Spare segments hold descriptors too, and must not crowd out what is in use.
size_t MaxSpareSegments();

}  // namespace rdmad::edge
