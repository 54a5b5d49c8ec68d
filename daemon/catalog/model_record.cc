#include "daemon/catalog/model_record.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/limits.h"

namespace rdmad::catalog {
namespace {

constexpr int kRunsRemembered = 256;
constexpr int kLivesRemembered = 16;  // Not counting lives that still have a version.
constexpr int kOutcomesRemembered = 4 * kMaxPendingVersions;
constexpr size_t kMaxErrorBytes = 1024;

template <typename T>
void KeepLast(google::protobuf::RepeatedPtrField<T>& items, int count) {
  if (items.size() > count) items.DeleteSubrange(0, items.size() - count);
}

template <typename T, typename Predicate>
void EraseIf(google::protobuf::RepeatedPtrField<T>& items, Predicate predicate) {
  items.erase(std::remove_if(items.begin(), items.end(), predicate), items.end());
}

const std::string& CurrentRun(const wire::Model& record) { return *record.runs().rbegin(); }

// 2 for "@2", and nothing for a label that a trainer chose.
std::optional<uint32_t> AutomaticOrdinal(absl::string_view run) {
  if (run.empty()) return 1;
  uint32_t ordinal = 0;
  const bool parsed = absl::SimpleAtoi(run.substr(1), &ordinal);
  return parsed && run == absl::StrCat("@", ordinal) ? std::optional(ordinal) : std::nullopt;
}

wire::Life* MutableLife(wire::Model& record, uint64_t id) {
  const auto found = std::ranges::find(*record.mutable_lives(), id, &wire::Life::id);
  return found == record.mutable_lives()->end() ? nullptr : &*found;
}

bool IsEarlier(const wire::Attempt& a, const wire::Attempt& b) {
  return std::pair(a.version(), a.serial()) < std::pair(b.version(), b.serial());
}

template <typename Predicate>
const wire::Outcome* LastOutcome(const wire::Model& record, Predicate is_wanted) {
  for (const wire::Outcome& outcome : std::views::reverse(record.outcomes())) {
    if (is_wanted(outcome.attempt())) return &outcome;
  }
  return nullptr;
}

// Makes `run` the current run, which fences the previous run.
absl::Status EnterRun(wire::Model& record, const std::string& run) {
  RDMAD_RETURN_IF_ERROR(CheckNotFenced(record, run));
  if (IsCurrentRun(record, run)) return absl::OkStatus();
  for (wire::Life& life : *record.mutable_lives()) life.set_fenced(true);
  record.add_runs(run);
  record.clear_highest();
  record.clear_unreadable();
  KeepLast(*record.mutable_runs(), kRunsRemembered);
  return absl::OkStatus();
}

wire::Version* MutableVersion(wire::Model& record, VersionId id) {
  const auto found = std::ranges::find(*record.mutable_versions(), id, IdOf);
  return found == record.mutable_versions()->end() ? nullptr : &*found;
}

void Unlist(wire::Model& record, VersionId id) {
  EraseIf(*record.mutable_versions(),
          [id](const wire::Version& version) { return IdOf(version) == id; });
}

void LeaveToStore(wire::Version& version) {
  for (wire::Process& holder : *version.mutable_holders()) holder.clear_incarnation();
  version.clear_addresses();
}

// Retires all versions but the newest `keep` of the newest version's run, the pinned versions, and
// the newest durable version.
void RetireSurplus(wire::Model& record) {
  if (record.versions().empty()) return;
  const wire::Version& newest = *record.versions().rbegin();
  std::vector<VersionId> surplus;
  int kept = 0;
  bool seen_durable = false;
  for (wire::Version& version : std::views::reverse(*record.mutable_versions())) {
    const bool is_newest_durable = version.durable() && !std::exchange(seen_durable, true);
    const bool is_kept = version.run() == newest.run() && ++kept <= std::max(newest.keep(), 1);
    if (is_kept || IsPinned(record, IdOf(version))) continue;
    is_newest_durable ? LeaveToStore(version) : surplus.push_back(IdOf(version));
  }
  for (const VersionId id : surplus) Unlist(record, id);
}

std::string ExplainUnreadable(uint64_t number) {
  return absl::StrCat("version ", number,
                      " is in the store, but cannot be read; `rdmactl ls` says why");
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

std::string DescribeForLog(const ModelKey& key) {
  return absl::StrCat("model ", Quote(key.model), " in namespace ", Quote(key.name_space));
}

std::string DescribeForLog(const ModelKey& key, const std::string& run, uint64_t number) {
  return absl::StrCat("version ", number, " of ", DescribeForLog(key), " (", DescribeRun(run), ")");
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

std::string DescribeRun(const std::string& run) {
  return run.empty() ? "the unlabelled run" : "run " + Quote(run);
}

bool IsAutomatic(const std::string& run) { return AutomaticOrdinal(run).has_value(); }

std::string NextAutomaticRun(const wire::Model& record) {
  // If the model has commits, do not reuse the empty label. It marks a model's first run, and the
  // store keeps no run from before that.
  uint64_t last = record.last_sequence() > record.removed_through() ? 1 : 0;
  for (const std::string& run : record.runs()) {
    last = std::max<uint64_t>(last, AutomaticOrdinal(run).value_or(0));
  }
  return last == 0 ? "" : absl::StrCat("@", last + 1);
}

bool IsCurrentRun(const wire::Model& record, const std::string& run) {
  return !record.runs().empty() && CurrentRun(record) == run;
}

bool SameAttempt(const wire::Attempt& a, const wire::Attempt& b) {
  return a.version() == b.version() && a.serial() == b.serial() && a.life() == b.life() &&
         a.run() == b.run();
}

const wire::Life* FindLife(const wire::Model& record, uint64_t id) {
  const auto found = std::ranges::find(record.lives(), id, &wire::Life::id);
  return found == record.lives().end() ? nullptr : &*found;
}

absl::Status CheckNotFenced(const wire::Model& record, const std::string& run) {
  if (IsCurrentRun(record, run) || std::ranges::count(record.runs(), run) == 0) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "%s is fenced, because %s started after it; stop this trainer, or restart it under a new run "
      "label (RDMAD_RUN)",
      DescribeRun(run), DescribeRun(CurrentRun(record)));
}

absl::Status CheckNotFenced(const wire::Model& record, const wire::Life& life) {
  RDMAD_RETURN_IF_ERROR(CheckNotFenced(record, life.run()));
  if (!life.fenced()) return absl::OkStatus();
  if (!life.has_death()) {
    return FailedPrecondition("this trainer is fenced, because a push was forced over it; stop it");
  }
  return FailedPrecondition(
      "this trainer is fenced, because one of its ranks died and another trainer has started "
      "since; restart all of its ranks together. To replace single ranks, give the run a label "
      "(RDMAD_RUN)");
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

wire::Attempt NextAttempt(const wire::Model& record, const wire::Life& life,
                          std::optional<uint64_t> version) {
  wire::Attempt attempt;
  attempt.set_run(life.run());
  attempt.set_life(life.id());
  attempt.set_version(
      version.value_or(IsCurrentRun(record, life.run()) ? record.highest() + 1 : 1));
  const wire::Outcome* last = LastOutcome(record, [&](const wire::Attempt& earlier) {
    return earlier.life() == life.id() && earlier.version() == attempt.version();
  });
  attempt.set_serial(last == nullptr ? 0 : last->attempt().serial() + 1);
  return attempt;
}

std::optional<absl::Status> OutcomeOf(const wire::Model& record, const wire::Attempt& attempt) {
  for (const wire::Outcome& outcome : record.outcomes()) {
    if (!SameAttempt(outcome.attempt(), attempt)) continue;
    return absl::Status(static_cast<absl::StatusCode>(outcome.code()), outcome.error());
  }
  const wire::Life* life = FindLife(record, attempt.life());
  absl::Status possible = life == nullptr ? absl::OkStatus() : CheckNotFenced(record, *life);
  possible.Update(CheckMayPush(record, attempt.run(), attempt.version()));
  return possible.ok() ? std::nullopt : std::optional(possible);
}

absl::Status CheckMayFollow(const wire::Model& record, const std::string& run) {
  if (CheckNotFenced(record, run).ok()) return absl::OkStatus();
  return NotFound(
      "%s is fenced, because %s started after it. Ask for that one, or for none (run=, RDMAD_RUN)",
      DescribeRun(run), DescribeRun(CurrentRun(record)));
}

absl::StatusOr<const wire::Version*> FindVersion(const wire::Model& record, uint64_t number,
                                                 const std::optional<std::string>& run) {
  if (record.runs().empty()) return nullptr;
  const std::string meant = run.value_or(CurrentRun(record));
  for (const wire::Version& version : record.versions()) {
    if (version.number() == number && version.run() == meant) return &version;
  }
  RDMAD_RETURN_IF_ERROR(CheckMayFollow(record, meant));
  if (!IsCurrentRun(record, meant) || !record.has_highest() || number > record.highest()) {
    return nullptr;
  }
  if (std::ranges::count(record.unreadable(), number, &wire::Model::Unreadable::number) > 0) {
    return DataLoss("%s", ExplainUnreadable(number));
  }
  return NotFound(
      "it has been retired or removed, or never committed; %s. Pull the newest, or keep more "
      "versions (--keep)",
      ListKept(record));
}

const wire::Version* FindVersion(const wire::Model& record, VersionId id) {
  const auto found = std::ranges::find(record.versions(), id, IdOf);
  return found == record.versions().end() ? nullptr : &*found;
}

bool IsPinned(const wire::Model& record, VersionId id) {
  return std::ranges::count(record.pins(), static_cast<uint64_t>(id),
                            &wire::Model::Pin::version_id) > 0;
}

bool WasRemoved(const wire::Model& record, VersionId id, uint64_t sequence) {
  return sequence <= record.removed_through() ||
         std::ranges::count(record.removed(), static_cast<uint64_t>(id)) > 0;
}

bool WasResetBefore(const wire::Model& record, uint64_t micros) {
  return record.removed_through() != 0 && record.removed_through() == record.last_sequence() &&
         record.removed_through() < micros;
}

std::string ExplainAbsence(const wire::Model& record, std::optional<uint64_t> number,
                           const std::optional<std::string>& run) {
  if (record.runs().empty()) {
    return "nothing has been pushed under that name; check it, and the namespace, with `rdmactl "
           "ls`";
  }
  if (run && !IsCurrentRun(record, *run)) {
    return absl::StrCat(DescribeRun(*run), " has not started; ", ListKept(record));
  }
  if (!number && !record.unreadable().empty()) {
    return ExplainUnreadable(record.unreadable().rbegin()->number());
  }
  const wire::Outcome* last = LastOutcome(record, [&](const wire::Attempt& attempt) {
    return !number || (attempt.run() == CurrentRun(record) && attempt.version() == *number);
  });
  if (last == nullptr || last->code() == 0) return ListKept(record);
  return absl::StrCat("its last push failed: ", last->error());
}

absl::Status BeginLife(wire::Model& record, const wire::Life& life,
                       const std::vector<uint64_t>& replaced) {
  if (FindLife(record, life.id()) != nullptr) return absl::OkStatus();
  RDMAD_RETURN_IF_ERROR(EnterRun(record, life.run()));
  for (const uint64_t id : replaced) {
    if (wire::Life* old = MutableLife(record, id)) old->set_fenced(true);
  }
  *record.add_lives() = life;
  int surplus = record.lives_size() - kLivesRemembered;
  EraseIf(*record.mutable_lives(), [&](const wire::Life& old) {
    return surplus-- > 0 &&
           std::ranges::count(record.versions(), old.id(), &wire::Version::life) == 0;
  });
  return absl::OkStatus();
}

void AddNews(wire::Life& life, const wire::Life& news) {
  if (news.had_reader()) life.set_had_reader(true);
  if (news.has_death() && (!life.has_death() || IsEarlier(life.death(), news.death()))) {
    *life.mutable_death() = news.death();
  }
}

void AddNews(wire::Model& record, const wire::Life& news) {
  if (wire::Life* life = MutableLife(record, news.id())) AddNews(*life, news);
}

void Commit(wire::Model& record, const wire::Attempt& attempt, const wire::Version& version,
            bool persistent) {
  // A catalog that lost everything may have to learn of the run from its commit.
  if (OutcomeOf(record, attempt) || !EnterRun(record, attempt.run()).ok()) return;
  Record(record, attempt, version.parts_size(), absl::OkStatus());
  record.set_highest(attempt.version());
  if (wire::Life* life = MutableLife(record, attempt.life())) {
    life->set_commits(life->commits() + 1);
    life->set_world_size(std::max(life->world_size(), version.parts_size()));
    life->set_persistent(persistent);
    if (IsEarlier(life->death(), attempt)) life->clear_death();  // The life has recovered.
  }
  wire::Version& added = *record.add_versions() = version;
  added.set_sequence(std::max(version.sequence(), record.last_sequence() + 1));
  record.set_last_sequence(added.sequence());
  RetireSurplus(record);
}

void Abort(wire::Model& record, const wire::Attempt& attempt, int world_size,
           const absl::Status& cause) {
  if (!OutcomeOf(record, attempt)) Record(record, attempt, world_size, cause);
}

void MarkDurable(wire::Model& record, const wire::Version& version) {
  const VersionId id = IdOf(version);
  if (FindVersion(record, id) == nullptr) {
    // Skip a version whose life the record does not know, since it belongs to another job.
    if (version.sequence() <= record.durable_sequence() ||
        version.sequence() > record.last_sequence() || WasRemoved(record, id, version.sequence()) ||
        FindLife(record, version.life()) == nullptr) {
      return;
    }
    LeaveToStore(*record.add_versions() = version);
    std::stable_sort(record.mutable_versions()->pointer_begin(),
                     record.mutable_versions()->pointer_end(),
                     [](const auto* a, const auto* b) { return a->sequence() < b->sequence(); });
  }
  MutableVersion(record, id)->set_durable(true);
  record.set_durable_sequence(std::max(record.durable_sequence(), version.sequence()));
  RetireSurplus(record);
}

absl::Status AddPin(wire::Model& record, const wire::Model::Pin& pin) {
  if (std::ranges::count(record.pins(), pin.id(), &wire::Model::Pin::id) > 0) {
    return absl::OkStatus();
  }
  if (FindVersion(record, VersionId{pin.version_id()}) == nullptr) {
    return NotFound("it has just been retired or removed; %s", ListKept(record));
  }
  if (record.pins_size() >= kMaxPins) {
    return ResourceExhausted("the model has %d pins; release some", kMaxPins);
  }
  *record.add_pins() = pin;
  return absl::OkStatus();
}

void RemovePin(wire::Model& record, uint64_t id) {
  EraseIf(*record.mutable_pins(), [id](const wire::Model::Pin& pin) { return pin.id() == id; });
  RetireSurplus(record);
}

void Evict(wire::Model& record, VersionId id) {
  wire::Version* version = MutableVersion(record, id);
  if (version == nullptr || IsPinned(record, id)) return;
  version->durable() ? LeaveToStore(*version) : Unlist(record, id);
}

void RemoveVersion(wire::Model& record, VersionId id) {
  EraseIf(*record.mutable_pins(),
          [id](const wire::Model::Pin& pin) { return VersionId{pin.version_id()} == id; });
  EraseIf(*record.mutable_unreadable(),
          [id](const wire::Model::Unreadable& other) { return VersionId{other.id()} == id; });
  Unlist(record, id);
  auto& removed = *record.mutable_removed();
  if (std::ranges::count(removed, static_cast<uint64_t>(id)) > 0) return;
  if (removed.size() >= kMaxKeep) removed.erase(removed.begin());
  removed.Add(static_cast<uint64_t>(id));
}

void Reset(wire::Model& record, uint64_t now_micros) {
  record.set_last_sequence(std::max(record.last_sequence() + 1, now_micros));
  record.set_removed_through(record.last_sequence());
  record.clear_removed();
  record.clear_versions();
  record.clear_unreadable();
  record.clear_pins();
  record.clear_lives();
  record.clear_highest();
  KeepLast(*record.mutable_runs(), 1);
}

}  // namespace rdmad::catalog
