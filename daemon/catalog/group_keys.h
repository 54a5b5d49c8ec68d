#pragma once

// How a group's record is stored in its topic. The key "record" has everything but the members, who
// are in "seats-0", "seats-1" and so on, by rank. Every write is a compare-and-swap of "record",
// which atomically changes only the seats keys that differ. So a write's size does not depend on
// the group's size.

#include "daemon/catalog/entries.h"
#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

// Null if `entries` has no such group.
ModelRecord ReadGroup(const Entries& entries, const ModelKey& key);

// Returns the write that turns the group in `entries` into `record`, or deletes it if `record` is
// null.
wire::Write WriteGroup(const Entries& entries, const ModelKey& key, const wire::Model* record);

}  // namespace rdmad::catalog
