#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace rdmad::plan {

// A budget for the memory that the daemon uses to work out layouts, manifests and plans. A small
// input can expand to a large result, so each job estimates its need and reserves it before
// allocating (ALONE). Copies share one budget. Thread-safe.
class Workspace {
 public:
  using Reservation = std::shared_ptr<const void>;

  // With no limit.
  Workspace() : Workspace(UINT64_MAX) {}
  explicit Workspace(uint64_t size_bytes);

  uint64_t size_bytes() const;

  // Returns RESOURCE_EXHAUSTED, naming `job`, if `bytes` exceeds the whole workspace.
  absl::Status CheckFits(uint64_t bytes, absl::string_view job) const;

  // As CheckFits, and then blocks until other jobs have made room. Only for workers. To avoid
  // deadlock, the caller must hold no other reservation, and must release this one before its job
  // ends.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes, absl::string_view job) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace rdmad::plan
