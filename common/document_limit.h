#pragma once

#include <cstdint>

#include "common/status.h"
#include "common/units.h"

namespace rdmad {

inline constexpr uint64_t kMaxDocumentBytes = 1 * kGiB;

// A client checks this before it sends a document, and the daemon as the document arrives.
inline absl::Status CheckDocumentSize(uint64_t size_bytes) {
  if (size_bytes <= kMaxDocumentBytes) return absl::OkStatus();
  return InvalidArgument("a layout or metadata may have at most %s; split the model",
                         FormatBytes(kMaxDocumentBytes));
}

}  // namespace rdmad
