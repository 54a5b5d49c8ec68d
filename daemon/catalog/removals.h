#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

// What `rm` has taken, for longer than the catalog remembers it.
//
// A catalog that restarts is filled from the daemons' copies, and the copy of one that was cut off
// still has what was removed meanwhile. So every daemon amends such a record when it sees one. The
// daemon that served the `rm` may be the only one that knows, and so keeps this in a file too.
class Removals final : public Activity {
 public:
  explicit Removals(const Dependencies& deps);

  // Notes the record's removals. Returns the record itself, or its next revision if it lacks any.
  ModelRecord Amend(const ModelRecord& record);

  // Answers once the file has all that has been noted.
  void Save(Reply<void> reply);

 private:
  using Entry = wire::RemovalLog::Entry;

  void Note(const Entry& seen);
  void Write();

  const Dependencies& deps_;
  std::list<Entry> entries_;  // Oldest first.
  std::map<uint64_t, std::list<Entry>::iterator> by_origin_;
  std::vector<Reply<void>> waiters_;
  bool writing_ = false;
};

}  // namespace rdmad::catalog
