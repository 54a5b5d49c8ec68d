#pragma once

// Which of a model's folders stay, and which come back after every daemon has stopped. Pure.

#include <set>
#include <vector>

#include "daemon/archive/folder.h"

namespace rdmad::archive {

// What the node that sweeps knows of the versions that it publishes.
struct Sweep {
  std::set<catalog::VersionId> busy;      // Being written or read.
  std::set<catalog::VersionId> finished;  // Retired, and no longer either.
};

// `record` must have been read after `entries`, so that it knows of each. What it lists always
// stays. A persistent version that it has retired stays until enough newer ones are durable, and
// one that cannot be read stays until `rm`.
std::vector<disk::Path> ListDoomed(const std::vector<Entry>& entries, const wire::Model& record,
                                   const Sweep& sweep);

// Gives the record the persistent versions that it lacks: all of them if it has never heard of the
// model, and otherwise those that came after its last commit.
void Restore(const std::vector<Entry>& entries, wire::Model& record);

}  // namespace rdmad::archive
