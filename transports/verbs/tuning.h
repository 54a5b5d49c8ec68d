#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "transports/finding.h"

namespace rdmad::verbs {

inline constexpr int kMaxServiceLevel = 15;

// An optional setting and its origin, such as "--pkey" or "NCCL_IB_TC in /etc/nccl.conf".
template <typename T>
struct Tuned {
  std::optional<T> value;
  std::string origin;
};

// The operator's fabric settings. docs/hardware.md says what each does on each link layer.
struct Tuning {
  Tuned<uint8_t> traffic_class;
  Tuned<uint8_t> service_level;
  Tuned<uint16_t> pkey;
  Tuned<uint16_t> pkey_index;  // NCCL's older way to name a partition. `pkey` takes precedence.
  Tuned<int> queue_pairs;
  Tuned<bool> relaxed_ordering;

  std::vector<Finding> findings;  // About settings that could not be used.
};

}  // namespace rdmad::verbs
