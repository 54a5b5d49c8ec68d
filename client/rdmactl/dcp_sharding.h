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
  std::optional<Dims> global_shape;  // Only files from rdmad's store record it.
};

// Reads DCP's sharding from a file's metadata, and removes it from there. The result is empty if
// the file has none.
absl::StatusOr<std::map<std::string, Placement>> TakeDcpSharding(SafetensorsHeader& header);

}  // namespace rdmad::ctl
