// The log lines of a Push.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/base/log.h"
#include "daemon/catalog/lives.h"
#include "daemon/push/push.h"

namespace rdmad::push {

std::string Push::SubjectForLog() const {
  const std::string what =
      attempt_ ? catalog::DescribeForLog(spec_.model, attempt_->run(), attempt_->version())
               : catalog::DescribeForLog(spec_.model);
  return absl::StrCat("the push of ",
                      claim_.world_size == 1 ? "" : absl::StrCat("rank ", claim_.rank, " of "),
                      what, " by ", client_);
}

void Push::LogNewLife(const wire::Model& before) const {
  const wire::Life& life = ruling_.life;
  if (catalog::FindLife(before, life.id()) != nullptr) return;
  const bool is_new_run = !catalog::IsCurrentRun(before, life.run());
  // Publishers such as `rdmactl push` begin a life for every version, so their commit's line is
  // enough.
  if (!life.publisher() || (is_new_run && !before.runs().empty())) {
    LogInfo("%s, of uid %d, has %s %s of %s", client_, life.uid(),
            is_new_run ? "started" : "taken up", catalog::DescribeRun(life.run()),
            catalog::DescribeForLog(spec_.model));
  }
  const catalog::Lives lives(view_);
  for (const wire::Life& old : before.lives()) {
    const bool is_fenced = is_new_run || std::ranges::count(ruling_.replaced, old.id()) > 0;
    if (!is_fenced || old.fenced() || lives.TrainersOf(old).empty()) continue;
    LogWarning("%s has fenced the trainer of %s of %s: %s", client_,
               catalog::DescribeRun(old.run()), catalog::DescribeForLog(spec_.model),
               lives.DescribeOwner(old));
  }
}

void Push::LogOutcome() const {
  if (!outcome_->ok())
    return LogWarning("%s did not commit: %s", SubjectForLog(), outcome_->message());
  if (claim_.rank != 0) return;
  const wire::Version* version =
      catalog::FindVersion(*view_.record, attempt_->version(), attempt_->run()).value_or(nullptr);
  // Later commits may have retired the version in the same update that reported it.
  const std::string size = version == nullptr
                               ? ""
                               : absl::StrCat(FormatCount(version->tensors(), "tensor"), ", ",
                                              FormatBytes(version->bytes()), ", ");
  LogInfo("committed %s: %s%s, %s after %s began to push it",
          catalog::DescribeForLog(spec_.model, attempt_->run(), attempt_->version()), size,
          FormatCount(claim_.world_size, "rank"), FormatSeconds(Now() - started_), client_);
}

}  // namespace rdmad::push
