#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "client/pull/install.h"
#include "client/session/mapped_segment.h"

namespace rdmad::pull {

// What a stage has on loan, as this process maps it.
struct StagedMemory {
  using Mapper = std::function<absl::StatusOr<session::MappingRef>(uint64_t segment)>;

  // Maps the segments, and pins what a GPU will read of those on the host.
  static absl::StatusOr<StagedMemory> Map(const v1::Staged& staged, const Mapper& map);

  std::map<uint64_t, session::MappingRef> segments;  // By ID.
  std::vector<Source> sources;  // As the install plan numbers them, and then their heads.
  std::string host_staging;     // Why some could not be pinned.
};

}  // namespace rdmad::pull
