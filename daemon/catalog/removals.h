#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

// Remembers what `rdmactl rm` has removed, for longer than the catalog does.
//
// A catalog that restarts is refilled from the daemons' copies, and a daemon that was cut off may
// still list versions that were removed meanwhile. So every daemon amends such a record when it
// sees one. The daemon that served the `rm` may be the only one that knows, so it also saves its
// removals to a file.
class Removals final : public Activity {
 public:
  explicit Removals(const Dependencies& deps);

  // Notes the record's removals. If the record lacks some known removals, returns a new revision
  // that has them. Otherwise returns the record itself.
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
