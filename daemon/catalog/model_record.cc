#include "daemon/catalog/model_record.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/limits.h"

namespace rdmad {
namespace {

constexpr int kRunsRemembered = 256;
constexpr int kOutcomesRemembered = 4 * kMaxPendingVersions;
constexpr size_t kMaxErrorBytes = 1024;

template <typename T>
void KeepLast(google::protobuf::RepeatedPtrField<T>& items, int count) {
  if (items.size() > count) items.DeleteSubrange(0, items.size() - count);
}

template <typename Predicate>
void EraseVersionsIf(wire::Model& record, Predicate predicate) {
  auto& versions = *record.mutable_versions();
  versions.erase(std::remove_if(versions.begin(), versions.end(), predicate), versions.end());
}

std::string DescribeRun(const std::string& run) {
  return run.empty() ? "the unlabelled run" : "run " + Quote(run);
}

const std::string& CurrentRun(const wire::Model& record) { return *record.runs().rbegin(); }

absl::Status CheckNotFenced(const wire::Model& record, const std::string& run) {
  if (IsCurrentRun(record, run) || std::ranges::count(record.runs(), run) == 0) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "%s is fenced, because %s started after it; stop this trainer, or restart it under a new run "
      "label (RDMAD_RUN)",
      DescribeRun(run), DescribeRun(CurrentRun(record)));
}

const wire::Outcome* LastOutcome(const wire::Model& record, const std::string& run,
                                 uint64_t number) {
  for (const wire::Outcome& outcome : std::views::reverse(record.outcomes())) {
    if (outcome.attempt().run() == run && outcome.attempt().version() == number) return &outcome;
  }
  return nullptr;
}

void Record(wire::Model& record, const wire::Attempt& attempt, int world_size,
            const absl::Status& result) {
  wire::Outcome& outcome = *record.add_outcomes();
  *outcome.mutable_attempt() = attempt;
  outcome.set_code(static_cast<int>(result.code()));
  outcome.set_error(Abbreviate(Printable(result.message()), kMaxErrorBytes));
  outcome.set_world_size(world_size);
  KeepLast(*record.mutable_outcomes(), kOutcomesRemembered);
}

std::string ListKept(const wire::Model& record) {
  std::vector<std::string> numbers;
  for (const wire::Version& version : std::views::reverse(record.versions())) {
    if (IsCurrentRun(record, version.run())) numbers.push_back(absl::StrCat(version.number()));
  }
  return absl::StrCat(DescribeRun(CurrentRun(record)), " has ",
                      numbers.empty() ? "no version" : ListSome(numbers));
}

}  // namespace

std::string DescribeVersion(const ModelKey& key, uint64_t number) {
  return absl::StrCat("version ", number, " of model ", Quote(key.model));
}

bool IsWellFormed(const wire::Version& version) {
  const auto in_range = [&](const wire::Version::Part& part) {
    return std::cmp_less(part.holder(), version.holders_size()) &&
           std::cmp_less(part.layout(), version.layouts_size());
  };
  return !version.parts().empty() && version.parts_size() <= kMaxWorldSize &&
         std::ranges::all_of(version.parts(), in_range);
}

bool IsWellFormed(const wire::Model& record) {
  return std::ranges::all_of(record.versions(), [&](const wire::Version& version) {
    return !record.runs().empty() && IsWellFormed(version);
  });
}

bool IsCurrentRun(const wire::Model& record, const std::string& run) {
  return !record.runs().empty() && CurrentRun(record) == run;
}

bool SameAttempt(const wire::Attempt& a, const wire::Attempt& b) {
  return a.version() == b.version() && a.serial() == b.serial() && a.run() == b.run();
}

absl::Status CheckMayPush(const wire::Model& record, const std::string& run, uint64_t version) {
  RDMAD_RETURN_IF_ERROR(CheckNotFenced(record, run));
  if (!IsCurrentRun(record, run) || !record.has_highest() || version > record.highest()) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "%s has already committed version %d, and versions must increase within a run; a trainer "
      "that resumes from a checkpoint may repeat numbers under a new run label (RDMAD_RUN)",
      DescribeRun(run), record.highest());
}

wire::Attempt NextAttempt(const wire::Model& record, const std::string& run,
                          std::optional<uint64_t> version) {
  wire::Attempt attempt;
  attempt.set_run(run);
  attempt.set_version(version.value_or(IsCurrentRun(record, run) ? record.highest() + 1 : 1));
  const wire::Outcome* last = LastOutcome(record, run, attempt.version());
  attempt.set_serial(last == nullptr ? 0 : last->attempt().serial() + 1);
  return attempt;
}

std::optional<absl::Status> OutcomeOf(const wire::Model& record, const wire::Attempt& attempt) {
  for (const wire::Outcome& outcome : record.outcomes()) {
    if (!SameAttempt(outcome.attempt(), attempt)) continue;
    return absl::Status(static_cast<absl::StatusCode>(outcome.code()), outcome.error());
  }
  const absl::Status possible = CheckMayPush(record, attempt.run(), attempt.version());
  return possible.ok() ? std::nullopt : std::optional(possible);
}

absl::StatusOr<const wire::Version*> FindVersion(const wire::Model& record,
                                                 std::optional<uint64_t> number,
                                                 const std::optional<std::string>& run) {
  if (record.runs().empty()) return nullptr;
  // The newest may still be a fenced run's, but a bare number means the current run's.
  const std::optional<std::string> meant = run || !number ? run : CurrentRun(record);
  for (const wire::Version& version : std::views::reverse(record.versions())) {
    if ((!number || version.number() == *number) && (!meant || version.run() == *meant))
      return &version;
  }
  if (!meant) return nullptr;
  const bool passed =
      number && IsCurrentRun(record, *meant) && record.has_highest() && *number <= record.highest();
  if (!passed && CheckNotFenced(record, *meant).ok()) return nullptr;
  return NotFound(
      "it has been retired or removed, or never committed; %s. Pull the newest, or keep more "
      "versions (--keep)",
      ListKept(record));
}

const wire::Version* FindVersion(const wire::Model& record, VersionId id) {
  const auto found = std::ranges::find(record.versions(), id, IdOf);
  return found == record.versions().end() ? nullptr : &*found;
}

bool WasRemoved(const wire::Model& record, VersionId id, uint64_t sequence) {
  return sequence <= record.removed_through() ||
         std::ranges::count(record.removed(), static_cast<uint64_t>(id)) > 0;
}

bool WasResetBefore(const wire::Model& record, uint64_t micros) {
  return record.removed_through() != 0 && record.removed_through() == record.last_sequence() &&
         record.removed_through() < micros;
}

std::string ExplainAbsence(const wire::Model& record, std::optional<uint64_t> number) {
  if (record.runs().empty()) {
    return "nothing has been pushed under that name; check it, and the namespace, with `rdmactl "
           "ls`";
  }
  const wire::Outcome* last = nullptr;
  if (number) {
    last = LastOutcome(record, CurrentRun(record), *number);
  } else if (!record.outcomes().empty()) {
    last = &*record.outcomes().rbegin();
  }
  if (last == nullptr || last->code() == 0) return ListKept(record);
  return absl::StrCat("its last push failed: ", last->error());
}

absl::Status EnterRun(wire::Model& record, const std::string& run) {
  RDMAD_RETURN_IF_ERROR(CheckNotFenced(record, run));
  if (IsCurrentRun(record, run)) return absl::OkStatus();
  record.add_runs(run);
  record.clear_highest();
  KeepLast(*record.mutable_runs(), kRunsRemembered);
  return absl::OkStatus();
}

void Commit(wire::Model& record, const wire::Attempt& attempt, const wire::Version& version,
            int keep) {
  // A catalog that lost everything may have to learn of the run from its commit.
  if (OutcomeOf(record, attempt) || !EnterRun(record, attempt.run()).ok()) return;
  Record(record, attempt, version.parts_size(), absl::OkStatus());
  record.set_highest(attempt.version());
  EraseVersionsIf(record, [&](const wire::Version& old) { return old.run() != attempt.run(); });
  wire::Version& added = *record.add_versions() = version;
  added.set_keep(keep);
  added.set_sequence(std::max(version.sequence(), record.last_sequence() + 1));
  record.set_last_sequence(added.sequence());
  KeepLast(*record.mutable_versions(), keep);
}

void Abort(wire::Model& record, const wire::Attempt& attempt, int world_size,
           const absl::Status& cause) {
  if (!OutcomeOf(record, attempt)) Record(record, attempt, world_size, cause);
}

void Retire(wire::Model& record, VersionId id) {
  EraseVersionsIf(record, [id](const wire::Version& version) { return IdOf(version) == id; });
}

void RemoveVersion(wire::Model& record, VersionId id) {
  Retire(record, id);
  auto& removed = *record.mutable_removed();
  if (removed.size() >= kMaxKeep) removed.erase(removed.begin());
  removed.Add(static_cast<uint64_t>(id));
}

void Reset(wire::Model& record, uint64_t now_micros) {
  record.set_last_sequence(std::max(record.last_sequence(), now_micros));
  record.set_removed_through(record.last_sequence());
  record.clear_removed();
  record.clear_versions();
  record.clear_highest();
  KeepLast(*record.mutable_runs(), 1);
}

}  // namespace rdmad
