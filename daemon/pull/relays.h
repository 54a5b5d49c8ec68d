#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/runtime.h"
#include "daemon/catalog/view.h"

namespace rdmad::pull {

// A member that, according to the catalog, has a finished copy of part or all of a version.
struct Relay {
  wire::Process process;
  std::string address;
  std::vector<uint64_t> plans;  // The signatures of the plans whose pieces it has, sorted.

  bool Has(uint64_t plan) const;
};

// Sorted by name. This node may be among them.
std::vector<Relay> ListRelays(const catalog::ModelView& view, catalog::VersionId version);

// Puts the relays that have `plan` first. The rest follow in rounds, with one relay for each
// distinct set of plans in each round. Ties are in random order, which spreads the load.
void OrderRelays(std::vector<Relay>& relays, uint64_t plan, Runtime& runtime);

}  // namespace rdmad::pull
