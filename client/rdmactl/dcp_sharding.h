#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/box.h"
#include "kernels/safetensors.h"

namespace rdmad::ctl {

// Where a file's tensor lies within the global one.
struct Placement {
  Box box;
  std::optional<Dims> global_shape;  // Only our own store says.
};

// Reads DCP's sharding from a file's metadata, and takes it out of there. Empty if it has none.
absl::StatusOr<std::map<std::string, Placement>> TakeDcpSharding(SafetensorsHeader& header);

}  // namespace rdmad::ctl
