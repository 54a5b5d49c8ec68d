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

  // Sets the sources, of which there is one for each piece, and the counts of bytes. If some were
  // pushed on this `node`, that becomes the first route.
  void Write(const std::string& node, v1::Staged& staged) const;

  plan::PlanRef plan;
  std::string gpu;          // The reader's, if any.
  std::vector<Part> parts;  // For each of the plan's local ranks.
  std::vector<Copy> copies;
  std::shared_ptr<const std::vector<CopyLayout::Location>> locations;  // In `copies`.

  // Pieces of other readers' copies that have been brought to this one's GPU.
  SegmentRef mirror;
  absl::flat_hash_map<const engine::StagedPiece*, uint64_t> mirror_offsets_bytes;

  std::optional<Finding> host_staging;  // Why more were not.
};
using StagedSourcesRef = std::shared_ptr<const StagedSources>;

// The last step of a stage, which puts every byte where its reader can map it: on the reader's GPU,
// or at home.
//
// Readers on one node share what any of them fetches, wherever that lands. A piece that lies
// elsewhere is mirrored on this reader's GPU once it has arrived, as far as there is room, so no
// fetch is ever wasted.
class Delivery final : public Activity {
 public:
  struct Spec {
    StagedSources sources;      // With no extents yet.
    memory::Allocation mirror;  // With no size yet.
  };

  // The reader's own copy must have its memory, and may still be arriving. The others are whole.
  Delivery(const Dependencies& deps, Spec spec, Reply<StagedSourcesRef> done);

  // Nothing is answered before this.
  void OnAllArrived();

 private:
  void Allocate(uint64_t size_bytes);
  void Mirror(memory::Lent lent);
  void OnStageDone();
  void OnError(const absl::Status& error) override { done_(error); }

  const Dependencies& deps_;
  const std::shared_ptr<Spec> spec_;  // A worker has it at times.
  Reply<StagedSourcesRef> done_;
  bool has_far_extents_ = false;
  int stages_left_ = 2;  // The mirror, and the arrival.
};

}  // namespace rdmad::pull
