#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace rdmad::plan {

// A serialised v1::Layout or wire::PartLayout, measured but not parsed. Two serialised bytes can
// parse to a hundred, so a layout is checked against the limits first, and then parsed in sections.
struct LayoutText {
  static absl::StatusOr<LayoutText> Measure(absl::string_view bytes);

  std::vector<absl::string_view> sections;  // Consecutive, and each a valid message.
  size_t shards = 0;
  size_t aliases = 0;
  uint64_t parsed_bytes = 0;  // The most memory that its shards and aliases take once parsed.
};

}  // namespace rdmad::plan
