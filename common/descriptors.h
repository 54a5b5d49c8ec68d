#pragma once

// The daemon reserves the top of its file descriptor limit for its most important uses. As
// descriptors run out, the uses that are easiest to refuse are refused first.

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"

namespace rdmad {

enum class DescriptorUse : uint8_t {
  kSegment,  // Refused at 7/8 of the limit, so that a client can still connect and remove versions.
  kClient,   // Refused at 15/16 of the limit, which leaves room for peers.
  kConnection,  // Refused just short of the limit, which leaves room for files and probes.
};

// The soft limit, which an operator may change while the process runs.
size_t DescriptorLimit();

// Returns RESOURCE_EXHAUSTED, with the cause and the fix, unless a few descriptors are free for
// `use`. The check asks the kernel, so it also counts descriptors that libraries hold.
absl::Status CheckDescriptorsFor(DescriptorUse use);

}  // namespace rdmad
