#pragma once

// Pure functions that decide which of a model's folders stay in the store, and which versions are
// restored after every daemon has stopped.

#include <set>
#include <vector>

#include "daemon/archive/folder.h"

namespace rdmad::archive {

// What the node that sweeps knows of the versions that it publishes.
struct Sweep {
  std::set<catalog::VersionId> busy;      // Being written or read.
  std::set<catalog::VersionId> finished;  // Retired, and not being written or read.
};

// Returns the folders to delete. `record` must have been read after `entries`, so that it knows of
// every entry. A version that the record lists always stays. A retired persistent version stays
// until enough newer versions are durable. An unreadable version stays until `rdmactl rm`.
std::vector<disk::Path> ListDoomed(const std::vector<Entry>& entries, const wire::Model& record,
                                   const Sweep& sweep);

// Adds to the record the persistent versions that it lacks: all of them if the record is new, and
// otherwise the versions that came after its last commit.
void Restore(const std::vector<Entry>& entries, wire::Model& record);

}  // namespace rdmad::archive
