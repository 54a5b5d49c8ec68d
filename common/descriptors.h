#pragma once

// How the daemon shares out its limit of file descriptors. What is easiest to refuse stops first,
// and so leaves room for the rest.

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"

namespace rdmad {

enum class DescriptorUse : uint8_t {
  kSegment,     // Stops at 7/8 of the limit, so that a client can still connect and remove some.
  kClient,      // Stops at 15/16, which leaves room for peers.
  kConnection,  // Stops just short of the limit, which leaves room for files and probes.
};

// The soft limit, which an operator may change while the process runs.
size_t DescriptorLimit();

// RESOURCE_EXHAUSTED, with the cause and the fix, unless a few descriptors are free for `use`.
// It asks the kernel, so it also counts those that libraries hold.
absl::Status CheckDescriptorsFor(DescriptorUse use);

}  // namespace rdmad
