#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "client/pull/install.h"
#include "client/session/mapped_segment.h"

namespace rdmad::pull {

// The segments that a stage has on loan, mapped into this process.
struct StagedMemory {
  using Mapper = std::function<absl::StatusOr<session::MappingRef>(uint64_t segment)>;

  // Maps the segments, and pins the host ranges that a GPU will read.
  static absl::StatusOr<StagedMemory> Map(const v1::Staged& staged, const Mapper& map);

  std::map<uint64_t, session::MappingRef> segments;  // By ID.

  // In the install plan's order, followed by the GPU parts (heads) of split sources.
  std::vector<Source> sources;

  std::string host_staging;  // Why some host memory could not be pinned.
};

}  // namespace rdmad::pull
