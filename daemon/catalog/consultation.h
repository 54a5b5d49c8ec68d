#pragma once

// How a node that is cut off from the catalog checks that it knows a model's newest version.

#include <cstdint>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/view.h"

namespace rdmad::catalog {

struct Hearing {
  std::vector<wire::Knowledge> answers;

  // OK if some answer is confirmed, or if every node that could have committed has lost the catalog
  // too.
  absl::Status doubt;
};

// Asks the nodes that hold the newest version in `view` or have a trainer, and a few others.
// `catalog_host` is the incarnation of the daemon that hosts the catalog, if one does.
void ConsultPeers(const Dependencies& deps, const Activity& owner, const ModelView& view,
                  uint64_t catalog_host, Reply<Hearing> reply);

}  // namespace rdmad::catalog
