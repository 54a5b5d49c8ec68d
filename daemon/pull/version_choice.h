#pragma once

// Which version a reader gets, if any (CURRENT). Pure. docs/runs.md has the outcomes.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/catalog/view.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// A validated v1::VersionQuery.
struct VersionQuery {
  ModelKey model;
  std::optional<uint64_t> version;
  std::optional<std::string> run;
  absl::Duration timeout;
  v1::History history;
  bool observer = false;
  bool stop_at_warning = false;
  bool wants_whole = false;  // One that has lost any tensor counts as lost.

  std::optional<catalog::VersionId> id;  // Exactly that version, which has committed.
  bool was_newest = false;  // The number is probably what this client was just told is the newest.

  // "The newest" passes over these. If that leaves none, the first one's error is the answer.
  std::vector<catalog::VersionId> lost;
  absl::Status why_lost;

  void PassOver(const wire::Version& lost_version, const absl::Status& why) {
    lost.push_back(catalog::IdOf(lost_version));
    why_lost.Update(why);
  }
  bool wants_newest() const { return !version && !id; }
  std::string Describe() const;  // "version 7 of model 'policy'", or "model 'policy'".
  std::string DescribeForLog() const;
};

struct VersionChoice {
  const wire::Version* version = nullptr;  // In the view. Null if the reader must wait.
  std::vector<uint64_t> passed_over;       // The numbers of newer ones that are lost.

  // The reader becomes one of that life's, and so keeps it from being over.
  bool takes_part = false;

  // Set if it must wait for the next run: why, and how to ask for the last one.
  std::string warning;
};

// Whether the query is for what was lately the newest version, and the trainer has moved on since.
// Its holders may still have it.
bool WasOutrun(const wire::Model& record, const VersionQuery& query);

// The record as it would be had that version not retired. Null if it is not what the query means,
// or if it has been removed or fenced (CURRENT).
catalog::ModelRecord Relist(const wire::Model& record, const VersionQuery& query,
                            const wire::Version& recalled);

// An error if the version can never come.
absl::StatusOr<VersionChoice> ChooseVersion(const catalog::ModelView& view,
                                            const VersionQuery& query);

}  // namespace rdmad::pull
