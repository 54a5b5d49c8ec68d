#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/runtime.h"
#include "daemon/catalog/view.h"

namespace rdmad::pull {

// A member that has a finished copy of some of a version, as the catalog tells it.
struct Relay {
  wire::Process process;
  std::string address;
  std::vector<uint64_t> plans;  // The signatures of those whose pieces it has, in order.

  bool Has(uint64_t plan) const;
};

// By name. This node may be among them.
std::vector<Relay> ListRelays(const catalog::ModelView& view, catalog::VersionId version);

// Puts first those that have the plan, and then one of each kind before any second. Equals come in
// random order, which spreads the load.
void OrderRelays(std::vector<Relay>& relays, uint64_t plan, Runtime& runtime);

}  // namespace rdmad::pull
