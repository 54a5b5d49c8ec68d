#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "daemon/plan/manifest.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

inline Layout WholeTensors(const std::vector<TensorSpec>& tensors) {
  Layout layout;
  for (const TensorSpec& tensor : tensors)
    layout.shards.push_back({tensor, Box::Whole(tensor.shape)});
  return layout;
}

// Goes through the form in which layouts reach other nodes.
inline absl::StatusOr<ManifestRef> BuildManifest(const std::vector<Layout>& by_rank) {
  std::vector<PartLayoutRef> parts;
  for (const Layout& layout : by_rank) {
    const PartLayoutRef sent = PartLayout::Generalise(layout, static_cast<int>(parts.size()),
                                                      static_cast<int>(by_rank.size()));
    RDMAD_ASSIGN_OR_RETURN(parts.emplace_back(), PartLayout::Parse(sent->document));
  }
  return Manifest::Build(std::move(parts));
}

}  // namespace rdmad::test
