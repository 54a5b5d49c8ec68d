#pragma once

#include <cstdint>
#include <string>

namespace rdmad::memory {

// A limit on the host memory of a namespace, or of one model in it. A name of "*" applies the limit
// to each namespace, or each model, separately.
struct Quota {
  std::string name_space;
  std::string model;  // Empty for the namespace as a whole.
  uint64_t bytes = 0;
};

}  // namespace rdmad::memory
