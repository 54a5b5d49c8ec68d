#include "daemon/pull/version_choice.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/catalog/lives.h"

namespace rdmad::pull {
namespace {

bool IsAnyAlive(const catalog::Lives& lives) {
  return std::ranges::any_of(lives.List(), std::bind_front(&catalog::Lives::IsAlive, &lives));
}

// Whether an earlier run's durable version may replace a new run that was lost before any of it was
// durable, as it would after a restart of the catalog. It may not if the reader has installed
// something newer, or if any trainer is alive (CURRENT).
bool MayStandIn(const catalog::ModelView& view, const VersionQuery& query,
                const wire::Version& earlier) {
  return earlier.durable() && !query.run &&
         query.history.installed().sequence() <= earlier.sequence() &&
         !IsAnyAlive(catalog::Lives(view));
}

absl::StatusOr<VersionChoice> FindNewest(const catalog::ModelView& view,
                                         const VersionQuery& query) {
  const wire::Model& record = view.model();
  if (query.run) RDMAD_RETURN_IF_ERROR(catalog::CheckMayFollow(record, *query.run));
  VersionChoice choice;
  if (record.versions().empty()) return choice;
  // Until a run's first commit, the previous run still has the newest version.
  const std::string run = query.run.value_or(
      record.has_highest() ? *record.runs().rbegin() : record.versions().rbegin()->run());
  for (const wire::Version& version : std::views::reverse(record.versions())) {
    if (version.run() != run && (choice.passed_over.empty() || !MayStandIn(view, query, version))) {
      continue;
    }
    if (std::ranges::count(query.lost, catalog::IdOf(version)) == 0) {
      choice.version = &version;
      break;
    }
    choice.passed_over.push_back(version.number());
  }
  for (const wire::Model::Unreadable& stored : record.unreadable()) {
    if (choice.version != nullptr && choice.version->sequence() <= stored.follows()) {
      choice.passed_over.push_back(stored.number());
    }
  }
  std::ranges::sort(choice.passed_over, std::greater());
  return choice;
}

absl::StatusOr<VersionChoice> FindAskedFor(const catalog::ModelView& view,
                                           const VersionQuery& query) {
  if (query.wants_newest()) return FindNewest(view, query);
  const wire::Model& record = view.model();
  if (query.id) {
    const wire::Version* version = catalog::FindVersion(record, *query.id);
    if (version == nullptr) return NotFound("it has been retired or removed");
    VersionChoice choice = {version};
    for (const wire::Version& newer : std::views::reverse(record.versions())) {
      if (newer.sequence() > version->sequence() &&
          std::ranges::count(query.lost, catalog::IdOf(newer)) > 0) {
        choice.passed_over.push_back(newer.number());
      }
    }
    return choice;
  }
  RDMAD_ASSIGN_OR_RETURN(const wire::Version* version,
                         catalog::FindVersion(record, *query.version, query.run));
  return VersionChoice{version};
}

bool IsLoopThatHasGone(const catalog::Lives& lives, uint64_t id) {
  const std::optional<wire::Life> life = lives.Find(id);
  return life && catalog::IsLoop(*life) && !lives.IsAlive(*life);
}

// Publishers do not count, since nobody is expected to take a publisher's place.
bool HasTrainerGone(const wire::Model& record, const catalog::Lives& lives) {
  if (record.lives().empty() || record.lives().rbegin()->publisher()) return false;
  return !IsAnyAlive(lives);
}

bool GoesBack(const v1::History& history, const wire::Version& version) {
  // Compare sequences too, because after `rm` a run's name and numbers are reused.
  return history.installed().run() == version.run() &&
         history.installed().version() > version.number() &&
         history.installed().sequence() > version.sequence();
}

VersionChoice AwaitNextRun(const catalog::ModelView& view, const std::string& run,
                           absl::string_view why) {
  // While nodes return to the catalog, a trainer that is missing may not have gone.
  if (!view.members->settled && view.catalog.ok()) return {};
  return {.warning = absl::StrFormat(
              "%s, so this waits for the next run of model %s. To read %s, give run=%s", why,
              Quote(view.key.model),
              run.empty() ? "the old one" : "the old one, " + catalog::DescribeRun(run),
              Quote(run))};
}

}  // namespace

std::string VersionQuery::Describe() const {
  return version ? catalog::DescribeVersion(model, *version) : "model " + Quote(model.model);
}

std::string VersionQuery::DescribeForLog() const {
  return absl::StrCat(version ? absl::StrCat("version ", *version) : "the newest version", " of ",
                      catalog::DescribeForLog(model));
}

bool WasOutrun(const wire::Model& record, const VersionQuery& query) {
  if (!query.version || !(query.id || query.was_newest) || record.versions().empty()) return false;
  const wire::Version& newest = *record.versions().rbegin();
  return newest.number() > *query.version && catalog::IsCurrentRun(record, newest.run()) &&
         query.run.value_or(newest.run()) == newest.run();
}

catalog::ModelRecord Relist(const wire::Model& record, const VersionQuery& query,
                            const wire::Version& recalled) {
  if (!catalog::IsWellFormed(recalled) || !WasOutrun(record, query)) return nullptr;
  const catalog::VersionId id = catalog::IdOf(recalled);
  if (recalled.number() != query.version || query.id.value_or(id) != id ||
      !catalog::IsCurrentRun(record, recalled.run()) ||
      catalog::WasRemoved(record, id, recalled.sequence())) {
    return nullptr;
  }
  auto relisted = std::make_shared<wire::Model>(record);
  auto& versions = *relisted->mutable_versions();
  *versions.Add() = recalled;
  std::stable_sort(versions.pointer_begin(), versions.pointer_end(),
                   [](const auto* a, const auto* b) { return a->sequence() < b->sequence(); });
  return relisted;
}

absl::StatusOr<VersionChoice> ChooseVersion(const catalog::ModelView& view,
                                            const VersionQuery& query) {
  const wire::Model& record = view.model();
  const catalog::Lives lives(view);
  absl::StatusOr<VersionChoice> choice = FindAskedFor(view, query);
  if (query.observer) return choice;

  // A reader that names its run has said which job it belongs to.
  const bool is_guided = !query.run && !query.id;
  if (absl::IsNotFound(choice.status()) && is_guided && HasTrainerGone(record, lives)) {
    return AwaitNextRun(
        view, *record.runs().rbegin(),
        absl::StrCat("version ", *query.version, " is retired and its trainer has gone"));
  }
  if (!choice.ok() || choice->version == nullptr) return choice;

  const wire::Version& version = *choice->version;
  choice->takes_part =
      std::ranges::count(query.history.lives(), version.life()) > 0 || !lives.IsOver(version);
  if (!is_guided) return choice;
  if (!choice->takes_part) {
    return AwaitNextRun(view, version.run(),
                        absl::StrCat("version ", version.number(),
                                     " is of a job whose trainer and readers have all gone"));
  }
  // After `rm` of the newest version, going back to the version before is intended.
  const bool may_go_back = query.wants_newest() && choice->passed_over.empty();
  if (!may_go_back && GoesBack(query.history, version) &&
      IsLoopThatHasGone(lives, version.life())) {
    return AwaitNextRun(
        view, version.run(),
        absl::StrCat("version ", version.number(), " is older than version ",
                     query.history.installed().version(),
                     ", which this client has installed, and its trainer has gone"));
  }
  return choice;
}

}  // namespace rdmad::pull
