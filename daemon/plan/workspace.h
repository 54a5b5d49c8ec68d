#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace rdmad::plan {

// The daemon's own memory for working out layouts, manifests and plans. A small input can make a
// large one of these, so each job counts what it will need, and reserves that before it allocates
// (ALONE). Copies refer to the same memory. Thread-safe.
class Workspace {
 public:
  using Reservation = std::shared_ptr<const void>;

  // With no limit.
  Workspace() : Workspace(UINT64_MAX) {}
  explicit Workspace(uint64_t size_bytes);

  uint64_t size_bytes() const;

  // RESOURCE_EXHAUSTED, which names `job`, if that much can never be had.
  absl::Status CheckFits(uint64_t bytes, absl::string_view job) const;

  // As CheckFits, and then waits for other jobs to make room. For workers, which must hold no other
  // reservation, and end this one before their job does.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes, absl::string_view job) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace rdmad::plan
