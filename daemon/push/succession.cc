#include "daemon/push/succession.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/status.h"
#include "daemon/catalog/lives.h"

namespace rdmad::push {
namespace {

constexpr const char* kGiveNamespaces = "Give each job its own RDMAD_NAMESPACE";

class Succession {
 public:
  Succession(const Claim& claim, const catalog::ModelView& view, uint64_t fresh_id)
      : claim_(claim),
        trainer_(claim.trainer),
        record_(*view.record),
        lives_(view),
        listed_(lives_.List()),
        own_(FindOwn()),
        fresh_id_(fresh_id) {}

  Ruling Rule() const {
    if (labelled()) {
      if (absl::Status open = catalog::CheckNotFenced(record_, claim_.label); !open.ok()) {
        return {.refusal = std::move(open)};
      }
      if (MayRepeatUnreadable()) {
        return {.refusal = FailedPrecondition(
                    "the store has a version %d that cannot be read, and that may be of this run; "
                    "push another number, or remove that one with `rdmactl rm`",
                    *claim_.version)};
      }
    }
    if (const std::optional<std::string> run = BoundRun()) {
      absl::Status open = own_ == nullptr ? catalog::CheckNotFenced(record_, *run)
                                          : catalog::CheckNotFenced(record_, *own_);
      if (!open.ok()) return {.refusal = std::move(open)};
      // The record has lost or forgotten the client's life. All its ranks restore it under the same
      // ID.
      if (own_ == nullptr)
        return Begin(trainer_.life(), record_.runs().empty() ? run : std::nullopt);
      if (Suits(*own_))
        return Join(HadAllRanks(*own_) || own_->has_death() ? *own_ : FindRestOfJob());
    }
    if (const wire::Life* life = FindLifeToJoin()) return Join(*life);
    if (const wire::Life* life = FindLatest(&Succession::IsContested)) return Contest(*life);
    return Begin(fresh_id_, std::nullopt);
  }

 private:
  using Test = bool (Succession::*)(const wire::Life&) const;

  bool labelled() const { return !claim_.label.empty(); }
  bool Means(const std::string& run) const {
    return labelled() ? run == claim_.label : catalog::IsAutomatic(run);
  }
  bool MeansCurrentRun() const {
    return !record_.runs().empty() && Means(*record_.runs().rbegin());
  }
  bool GoesForwards() const {
    return !claim_.version || !record_.has_highest() || *claim_.version > record_.highest();
  }

  // Whether the push may reuse an unreadable version's number. In the current run, the check
  // against the highest number already prevents that.
  bool MayRepeatUnreadable() const {
    return claim_.version && !MeansCurrentRun() &&
           std::ranges::count(record_.unreadable(), *claim_.version,
                              &wire::Model::Unreadable::number) > 0;
  }

  // ---- Who is pushing

  // The life that this process belongs to. A publication between two steps does not take a rank out
  // of its training life.
  const wire::Life* FindOwn() const {
    const wire::Life* last = FindLastPushedIn();
    if (last == nullptr || !last->publisher() || trainer_.publisher()) return last;
    const auto trained = std::ranges::find(listed_, trainer_.training_life(), &wire::Life::id);
    return trained == listed_.end() || trained->fenced() ? last : &*trained;
  }

  // A process that sends no history is recognised from the rosters.
  const wire::Life* FindLastPushedIn() const {
    for (const wire::Life& life : std::views::reverse(listed_)) {
      const auto is_us = [&](const catalog::Lives::Trainer& other) {
        return other.entry.process() == trainer_.process();
      };
      if (trainer_.life() != 0 ? life.id() == trainer_.life()
                               : std::ranges::any_of(lives_.TrainersOf(life), is_us)) {
        return &life;
      }
    }
    return nullptr;
  }

  // The run that the client is bound to. A client stays with the life that it has pushed in, so a
  // fenced client stays fenced.
  std::optional<std::string> BoundRun() const {
    const bool bound = trainer_.life() != 0 && trainer_.has_run() && Means(trainer_.run());
    return bound ? std::optional(trainer_.run()) : std::nullopt;
  }

  // A trainer that rests between two pushes is alive to other processes, but may itself start a new
  // life.
  bool IsAlive(const wire::Life& life) const {
    const auto is_resting = [](const catalog::Lives::Trainer& rank) {
      return rank.entry.resting();
    };
    return lives_.IsAlive(life) &&
           (&life != own_ || !std::ranges::all_of(lives_.TrainersOf(life), is_resting));
  }

  bool IsSurelyOurJob(const wire::Life& life) const {
    return !trainer_.job().empty() && trainer_.job() == life.job();
  }

  bool MayBeOurJob(const wire::Life& life) const {
    return IsSurelyOurJob(life) || (trainer_.job() == life.job() && claim_.uid == life.uid() &&
                                    trainer_.launch() == life.launch());
  }

  // Whether this push could join `life`. A multi-rank push does not join a life that one process
  // began alone, unless it is surely of the same job. The job's other ranks could not tell that
  // life from another job's, so the process joins theirs instead.
  bool Suits(const wire::Life& life) const {
    return !life.fenced() && Means(life.run()) && life.publisher() == trainer_.publisher() &&
           (claim_.world_size == 1 || life.world_size() > 1 || IsSurelyOurJob(life) ||
            IsSharedPublication(life));
  }

  // ---- Joining

  const wire::Life* FindLatest(Test test) const {
    for (const wire::Life& life : std::views::reverse(listed_)) {
      if (Suits(life) && (this->*test)(life)) return &life;
    }
    return nullptr;
  }

  const wire::Life* FindLifeToJoin() const {
    const bool may_return = own_ != nullptr && Suits(*own_) && MayBeOurJob(*own_);
    if (may_return && IsAlive(*own_)) return own_;
    for (const Test test : {&Succession::IsSharedPublication, &Succession::IsOurLiveJob,
                            &Succession::AwaitsThisPush, &Succession::AwaitsThisRank}) {
      if (const wire::Life* life = FindLatest(test)) return life;
    }
    // No other rank shows which life to join, and other ranks may be choosing at this moment. The
    // catalog lets only one of them begin a life, but does not see them return to an old life. So
    // return only under conditions that all ranks see alike.
    if (!may_return || !GoesForwards()) return nullptr;
    const bool ranks_rest_in_it = lives_.IsAlive(*own_);
    return claim_.world_size == 1 || ranks_rest_in_it || HadAllRanks(*own_) ? own_ : nullptr;
  }

  bool HadAllRanks(const wire::Life& life) const {
    return life.commits() > 0 && life.world_size() >= claim_.world_size;
  }

  // Ranks that could not see each other at first, as in an outage, have each begun a life. They all
  // move to the latest.
  const wire::Life& FindRestOfJob() const {
    const wire::Life* other = FindLatest(&Succession::AwaitsThisRank);
    return other != nullptr && other > own_ && IsGathering(*other) ? *other : *own_;
  }

  bool IsSharedPublication(const wire::Life& life) const { return labelled() && life.publisher(); }

  bool IsOurLiveJob(const wire::Life& life) const { return IsSurelyOurJob(life) && IsAlive(life); }

  bool AwaitsThisPush(const wire::Life& life) const {
    return AwaitsThisRank(life) && life.first_version() == NextIn(life).version();
  }

  // Once a life has committed, or lost a rank, a new process for one of its ranks belongs to the
  // next life, unless the run has a label. Such a process may have started from an older
  // checkpoint.
  bool AwaitsThisRank(const wire::Life& life) const {
    if (claim_.world_size == 1 || !MayBeOurJob(life)) return false;
    const std::vector<catalog::Lives::Trainer> trainers = lives_.TrainersOf(life);
    if (trainers.empty() || HasThisRank(trainers)) return false;
    return IsGathering(life) || labelled();
  }

  static bool IsGathering(const wire::Life& life) {
    return life.commits() == 0 && !life.has_death();
  }

  bool HasThisRank(const std::vector<catalog::Lives::Trainer>& trainers) const {
    return std::ranges::any_of(trainers, [&](const catalog::Lives::Trainer& other) {
      return other.entry.rank() == claim_.rank;
    });
  }

  wire::Attempt NextIn(const wire::Life& life) const {
    return catalog::NextAttempt(record_, life, claim_.version);
  }

  Ruling Join(const wire::Life& life) const {
    const wire::Life* rival = FindRival(&life);
    if (rival == nullptr) return {.kind = Ruling::Kind::kJoin, .life = life};
    return claim_.force ? Begin(fresh_id_, std::nullopt) : DeferTo(*rival);
  }

  // ---- Rivals

  // Another training loop that is alive. If two ever are, the earlier one wins.
  const wire::Life* FindRival(const wire::Life* joined) const {
    for (const wire::Life& life : listed_) {
      if (!catalog::IsLoop(life) || !IsAlive(life)) continue;
      if (&life == joined) return nullptr;
      if (&life != own_) return &life;
    }
    return nullptr;
  }

  Ruling DeferTo(const wire::Life& owner) const {
    const std::string why =
        catalog::IsLoop(owner) || !MeansCurrentRun()
            ? "another job is pushing this model"
            : absl::StrFormat(
                  "versions must increase within a run, %s has already committed "
                  "version %d, and its trainer is still connected",
                  catalog::DescribeRun(owner.run()), record_.highest());
    return {.kind = Ruling::Kind::kDefer,
            .refusal = FailedPrecondition(
                "%s: %s. %s, or stop that one. A new run label (RDMAD_RUN) fences it, as does "
                "`rdmactl push --force`",
                why, lives_.DescribeOwner(owner), kGiveNamespaces)};
  }

  bool IsContested(const wire::Life& life) const {
    return claim_.world_size > 1 && IsGathering(life) && MayBeOurJob(life) &&
           life.first_version() == NextIn(life).version() && HasThisRank(lives_.TrainersOf(life));
  }

  Ruling Contest(const wire::Life& life) const {
    return {.refusal = AlreadyExists(
                "rank %d was pushed twice, by two processes, so there are two jobs or a wrong "
                "rank. The first began with %s. %s, and each process its own rank",
                claim_.rank, lives_.DescribeOwner(life), kGiveNamespaces),
            .spoiled = NextIn(life)};
  }

  // ---- Beginning

  // The live trainer that a new life would have to fence, or null. A new label may fence anyone.
  const wire::Life* FindObstacle() const {
    if (labelled() && !MeansCurrentRun()) return nullptr;
    if (const wire::Life* rival = FindRival(nullptr)) return rival;
    if (labelled() || (MeansCurrentRun() && GoesForwards())) return nullptr;
    // A process may leave its own labelled run, but may not repeat its own version numbers.
    const auto alive = std::ranges::find_if(listed_, [this](const wire::Life& life) {
      return IsAlive(life) && (&life != own_ || MeansCurrentRun());
    });
    return alive == listed_.end() ? nullptr : &*alive;
  }

  std::string ChooseRun(bool forced) const {
    if (labelled()) return claim_.label;
    const bool goes_on = MeansCurrentRun() && GoesForwards() && !forced;
    return goes_on ? *record_.runs().rbegin() : catalog::NextAutomaticRun(record_);
  }

  Ruling Begin(uint64_t id, const std::optional<std::string>& run) const {
    const wire::Life* obstacle = FindObstacle();
    if (obstacle != nullptr && !claim_.force) return DeferTo(*obstacle);
    Ruling ruling = {.kind = Ruling::Kind::kBegin};
    for (const wire::Life& old : listed_) {
      if (old.has_death() || &old == obstacle) ruling.replaced.push_back(old.id());
    }
    wire::Life& life = ruling.life;
    life.set_id(id);
    life.set_run(run.value_or(ChooseRun(obstacle != nullptr)));
    life.set_user(trainer_.user());
    life.set_uid(claim_.uid);
    life.set_job(trainer_.job());
    life.set_launch(trainer_.launch());
    life.set_publisher(trainer_.publisher());
    life.set_world_size(claim_.world_size);
    life.set_first_version(NextIn(life).version());
    return ruling;
  }

  const Claim& claim_;
  const v1::Trainer& trainer_;
  const wire::Model& record_;
  const catalog::Lives lives_;
  const std::vector<wire::Life> listed_;
  const wire::Life* const own_;  // In `listed_`, or null.
  const uint64_t fresh_id_;
};

}  // namespace

Ruling RuleOn(const Claim& claim, const catalog::ModelView& view, uint64_t fresh_id) {
  return Succession(claim, view, fresh_id).Rule();
}

}  // namespace rdmad::push
