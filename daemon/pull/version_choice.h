#pragma once

// Pure functions that decide which version a reader gets, if any (CURRENT). docs/runs.md lists the
// outcomes.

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
  bool wants_whole = false;  // A version that has lost any tensor counts as lost.

  std::optional<catalog::VersionId> id;  // Exactly that version, which has committed.
  bool was_newest = false;  // `version` was probably just described to this client as the newest.

  // A query for the newest version skips the `lost` versions. If none is left, the answer is
  // `why_lost`, which is the first loss's error.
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
  std::vector<uint64_t> passed_over;       // The numbers of newer versions that are lost.

  // The reader joins the version's life, which keeps that life from being over.
  bool takes_part = false;

  // Set if the reader must wait for the next run: why, and how to ask for the last run instead.
  std::string warning;
};

// Whether the query is for a version that was recently the newest, but that the trainer has since
// superseded. Its holders may still have it.
bool WasOutrun(const wire::Model& record, const VersionQuery& query);

// The record as it would be if `recalled` had not retired. Null if `recalled` is not what the query
// means, or has been removed or fenced (CURRENT).
catalog::ModelRecord Relist(const wire::Model& record, const VersionQuery& query,
                            const wire::Version& recalled);

// An error if the version can never come.
absl::StatusOr<VersionChoice> ChooseVersion(const catalog::ModelView& view,
                                            const VersionQuery& query);

}  // namespace rdmad::pull
