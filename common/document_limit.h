#pragma once

#include <cstdint>

#include "common/status.h"
#include "common/units.h"

namespace rdmad {

inline constexpr uint64_t kMaxDocumentBytes = 1 * kGiB;

// Checks the size of a serialised layout or of metadata. A client calls this before sending, and
// the daemon calls it again as the bytes arrive.
inline absl::Status CheckDocumentSize(uint64_t size_bytes) {
  if (size_bytes <= kMaxDocumentBytes) return absl::OkStatus();
  return InvalidArgument("a layout or metadata may have at most %s; split the model",
                         FormatBytes(kMaxDocumentBytes));
}

}  // namespace rdmad
