#pragma once

#include <map>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/memory/arena.h"
#include "daemon/memory/dependencies.h"

namespace rdmad::memory {

using Arenas = std::map<std::string, Arena>;  // By the GPU's UUID. The host's is under "".

// One try at getting a segment on a GPU. It never waits for room: host memory will do instead.
class GpuAllocation final : public Activity {
 public:
  struct Spec {
    std::string gpu;
    uint64_t size_bytes = 0;
    uint64_t affinity = 0;
    uint64_t id = 0;  // For the segment, if one has to be made.
  };

  // `done` gets a segment that counts as lent, or the finding that says why there is none.
  GpuAllocation(const Dependencies& deps, Arenas& arenas, Spec spec, Reply<SegmentRef> done);

 private:
  void Try(bool may_evict);
  void Create(Arena& arena);
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  Arenas& arenas_;
  Spec spec_;
  Reply<SegmentRef> done_;
};

}  // namespace rdmad::memory
