#include "daemon/catalog/lives.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace rdmad::catalog {

bool IsLoop(const wire::Life& life) {
  return !life.publisher() && (life.commits() > 1 || life.has_death());
}

// The roster of a daemon that was killed stays until its lease ends.
template <typename Predicate>
bool Lives::AnyRoster(const RostersByNode& rosters, Predicate test) const {
  return std::ranges::any_of(rosters, [&](const auto& entry) {
    return test(*entry.second) && !view_.members->IsGone(entry.second->node());
  });
}

std::optional<wire::Life> Lives::Find(uint64_t id) const {
  const wire::Life* recorded = FindLife(view_.model(), id);
  if (recorded == nullptr) return std::nullopt;
  wire::Life life = *recorded;
  for (const auto& [node, roster] : view_.rosters->of_trainers) {
    for (const wire::Life& news : roster->news()) {
      if (news.id() == id) AddNews(life, news);
    }
  }
  return life;
}

std::vector<wire::Life> Lives::List() const {
  std::vector<wire::Life> lives;
  for (const wire::Life& life : view_.model().lives()) lives.push_back(*Find(life.id()));
  return lives;
}

std::vector<Lives::Trainer> Lives::TrainersOf(const wire::Life& life) const {
  std::vector<Trainer> trainers;
  for (const auto& [node, roster] : view_.rosters->of_trainers) {
    for (const wire::Roster::Trainer& entry : roster->trainers()) {
      if (entry.life() == life.id() && !view_.members->IsGone(roster->node())) {
        trainers.push_back({node, entry});
      }
    }
  }
  return trainers;
}

bool Lives::IsAlive(const wire::Life& life) const {
  return !life.fenced() && !life.has_death() &&
         AnyRoster(view_.rosters->of_trainers, [&](const wire::Roster& roster) {
           return std::ranges::count(roster.trainers(), life.id(), &wire::Roster::Trainer::life) >
                  0;
         });
}

bool Lives::IsOver(const wire::Version& version) const {
  const std::optional<wire::Life> life = Find(version.life());
  if (!life || !IsLoop(*life) || life->persistent() || IsAlive(*life)) return false;
  // A loop that ended cleanly with no reader so far pushed for a reader that has yet to come.
  if (!life->had_reader() && !life->has_death() && !life->fenced()) return false;
  return !AnyRoster(view_.rosters->all, [&](const wire::Roster& roster) {
    return std::ranges::count(roster.read_lives(), life->id()) > 0;
  });
}

std::string Lives::DescribeOwner(const wire::Life& life) const {
  const std::vector<Trainer> trainers = TrainersOf(life);
  const auto first = std::ranges::min_element(
      trainers, {}, [](const Trainer& trainer) { return trainer.entry.rank(); });
  const std::string process =
      first == trainers.end()
          ? "a process that has gone"
          : absl::StrCat(Printable(first->entry.client()), " on node ", Quote(first->node));
  return absl::StrCat(process, ", of user ", life.user().empty() ? "" : Quote(life.user()) + " ",
                      "(uid ", life.uid(), ")");
}

}  // namespace rdmad::catalog
