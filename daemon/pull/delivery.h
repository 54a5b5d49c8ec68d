#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/memory/memory.h"
#include "daemon/parts/part.h"
#include "daemon/pull/copy_layout.h"
#include "daemon/pull/dependencies.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// Where a staged version's bytes lie for one reader, and how they came. It holds the extents that
// it names, and any thread may use it.
struct StagedSources {
  struct Part {
    parts::PartRef part;
    memory::Extents extents;
  };
  struct Copy {
    engine::PieceTableRef table;  // Every piece has arrived.
    memory::BufferRef buffer;
    memory::Extents extents;
    bool is_own = false;  // It was made for this reader.
  };

  // Fills in the sources, one for each local part and piece, and the counts of bytes. If some bytes
  // were pushed on this `node`, the first route says so.
  void Write(const std::string& node, v1::Staged& staged) const;

  plan::PlanRef plan;
  std::string gpu;          // The reader's, if any.
  std::vector<Part> parts;  // For each of the plan's local ranks.
  std::vector<Copy> copies;
  std::shared_ptr<const std::vector<CopyLayout::Location>> locations;  // In `copies`.

  // Pieces of other readers' copies that have been copied to this reader's GPU.
  SegmentRef mirror;
  absl::flat_hash_map<const engine::StagedPiece*, uint64_t> mirror_offsets_bytes;

  std::optional<Finding> host_staging;  // Why more pieces were not mirrored.
};
using StagedSourcesRef = std::shared_ptr<const StagedSources>;

// The last step of a stage, which puts every byte where its reader can map it: on the reader's GPU,
// or in host memory.
//
// Readers on one node share whatever any of them fetches, wherever it lands. A piece that landed
// elsewhere is *mirrored* on this reader's GPU, as far as there is room, so no piece is fetched
// twice.
class Delivery final : public Activity {
 public:
  struct Spec {
    StagedSources sources;      // With no extents yet.
    memory::Allocation mirror;  // With no size yet.
  };

  // The reader's own copy must have its memory, but may still be arriving. The other copies must be
  // complete.
  Delivery(const Dependencies& deps, Spec spec, Reply<StagedSourcesRef> done);

  // Call once every copy is complete. `done` is not answered before that.
  void OnAllArrived();

 private:
  void Allocate(uint64_t size_bytes);
  void Mirror(memory::Lent lent);
  void OnStageDone();
  void OnError(const absl::Status& error) override { done_(error); }

  const Dependencies& deps_;
  const std::shared_ptr<Spec> spec_;  // Shared with workers.
  Reply<StagedSourcesRef> done_;
  bool has_far_extents_ = false;
  int stages_left_ = 2;  // Filling the mirror, and OnAllArrived.
};

}  // namespace rdmad::pull
