#pragma once

// How a group's record lies in its topic. The key "record" has all but the members, who are in
// "seats-0", "seats-1" and so on, by rank. Every write compares and swaps "record", and changes in
// the same step only the seats that differ. So a write's size does not depend on the group's.

#include "daemon/catalog/entries.h"
#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

// Null if `entries` has no such group.
ModelRecord ReadGroup(const Entries& entries, const ModelKey& key);

// What turns the group in `entries` into `record`, or deletes it if that is null.
wire::Write WriteGroup(const Entries& entries, const ModelKey& key, const wire::Model* record);

}  // namespace rdmad::catalog
