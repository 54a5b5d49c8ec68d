#include "daemon/catalog/roster.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "daemon/base/limits.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"

namespace rdmad::catalog {
namespace {

// An outage of the catalog must not hold up a client that is leaving.
constexpr absl::Duration kLeavePatience = absl::Milliseconds(250);

constexpr size_t kReadLivesListed = 16;  // For each client and model.

// A client that pushes in one life has left its other lives. The exception is threads that push as
// ranks of one version: each may propose a life at once, and the thread that loses must still find
// the winner's rank.
bool Supersedes(const Roster::Trainer& later, const Roster::Trainer& earlier) {
  const bool is_same_step = later.entry.rank() != earlier.entry.rank() &&
                            later.sequence == earlier.sequence &&
                            later.last_push.run() == earlier.last_push.run() &&
                            later.last_push.version() == earlier.last_push.version();
  return later.entry.life() != earlier.entry.life() && !is_same_step;
}

}  // namespace

Roster::Roster(const ActorRef<Roster>& address, ActorRef<Catalog> catalog, wire::Process self)
    : Actor(address), catalog_(std::move(catalog)), self_(std::move(self)) {}

void Roster::OnSessionClosed(SessionId session) {
  sessions_.erase(session);
  for (const ModelKey& key : Drop(session, /*died=*/true)) Announce(key);
}

void Roster::AddTrainer(SessionId session, const ModelKey& model, const Trainer& trainer,
                        Reply<void> reply) {
  if (!sessions_.contains(session)) return reply(NoSuchSession());
  auto& clients = models_[model].clients;
  std::map<int, Trainer>& trainers = clients[session].trainers;
  const size_t superseded =
      std::erase_if(trainers, [&](const auto& other) { return Supersedes(trainer, other.second); });
  const bool is_new = trainers.insert_or_assign(trainer.entry.rank(), trainer).second;
  if (is_new) {
    for (Client& client : std::views::values(clients)) {
      std::erase_if(client.trainers, [&](const auto& other) {
        const wire::Roster::Trainer& entry = other.second.entry;
        return entry.resting() && entry.process() == trainer.entry.process();
      });
    }
  }
  if (is_new || superseded > 0 || reply.pending()) Announce(model, std::move(reply));
}

void Roster::AddReader(SessionId session, const ModelKey& model, uint64_t life, uint64_t sequence) {
  if (!sessions_.contains(session)) return;
  std::map<uint64_t, uint64_t>& lives = models_[model].clients[session].read_lives;
  if (!lives.insert_or_assign(life, sequence).second) return;
  if (lives.size() > kReadLivesListed) {
    lives.erase(std::ranges::min_element(lives, {}, [](const auto& read) { return read.second; }));
  }
  wire::Life news;
  news.set_id(life);
  news.set_had_reader(true);
  Tell(model, news);
  Announce(model);
}

void Roster::Leave(const v1::LeaveRequest& request, Reply<v1::LeaveResponse> reply) {
  const SessionId session{request.session()};
  const auto open = sessions_.find(session);
  if (open == sessions_.end()) return reply(NoSuchSession());
  const auto answer = [this, session] {
    const auto leaving = sessions_.find(session);
    if (leaving != sessions_.end()) leaving->second.reply(v1::LeaveResponse());
  };
  open->second = {std::move(reply), After(kLeavePatience, answer)};
  if (!request.failed() && sessions_.contains(SessionId{request.keeper()})) Rest(request);
  const std::vector<ModelKey> changed = Drop(session, /*died=*/request.failed());
  std::vector<Reply<bool>> known =
      Gather(changed.size(), Then<std::vector<bool>>([answer](const auto&) { answer(); }));
  for (size_t i = 0; i < changed.size(); ++i) {
    Announce(changed[i],
             Then<void>([told = std::move(known[i])](const absl::Status&) mutable { told(true); }));
  }
}

// Once a model is removed, a client that stays connected must not keep the model's roster key alive
// (BOUNDED).
void Roster::OnModelChanged(const ModelView& view) {
  const auto model = models_.find(view.key);
  const uint64_t removed = view.record->removed_through();
  if (model == models_.end() || std::exchange(model->second.removed_through, removed) == removed) {
    return;
  }
  auto& clients = model->second.clients;
  for (Client& client : std::views::values(clients)) {
    std::erase_if(client.trainers, [=](const auto& of) { return of.second.sequence <= removed; });
    std::erase_if(client.read_lives, [=](const auto& read) { return read.second <= removed; });
  }
  std::erase_if(clients, [](const auto& client) {
    return client.second.trainers.empty() && client.second.read_lives.empty();
  });
  Announce(view.key);
}

void Roster::AnnounceAgain() {
  const auto keys = std::views::keys(models_);
  for (const ModelKey& key : std::vector(keys.begin(), keys.end())) Announce(key);
}

void Roster::Rest(const v1::LeaveRequest& request) {
  const std::set<uint64_t> kept(request.kept_lives().begin(), request.kept_lives().end());
  for (Model& model : std::views::values(models_)) {
    const auto client = model.clients.find(SessionId{request.session()});
    if (client == model.clients.end()) continue;
    for (auto [rank, trainer] : client->second.trainers) {
      if (!trainer.mortal || !kept.contains(trainer.entry.life())) continue;
      trainer.entry.set_resting(true);
      model.clients[SessionId{request.keeper()}].trainers[rank] = std::move(trainer);
    }
  }
}

// Removes the session from every model, and returns those models.
std::vector<ModelKey> Roster::Drop(SessionId session, bool died) {
  std::vector<ModelKey> changed;
  for (auto& [key, model] : models_) {
    const auto client = model.clients.extract(session);
    if (!client) continue;
    changed.push_back(key);
    for (const Trainer& trainer : std::views::values(client.mapped().trainers)) {
      if (!died || !trainer.mortal) continue;
      LogWarning("rank %d of the trainer of %s has died (%s), at version %d of %s",
                 trainer.entry.rank(), DescribeForLog(key), trainer.entry.client(),
                 trainer.last_push.version(), DescribeRun(trainer.last_push.run()));
      wire::Life news;
      news.set_id(trainer.entry.life());
      *news.mutable_death() = trainer.last_push;
      Tell(key, news);
    }
  }
  return changed;
}

// The roster carries the news until the model's record has it, so that other nodes can always see
// it in one or the other.
void Roster::Tell(const ModelKey& key, const wire::Life& news) {
  models_.at(key).news[++tickets_] = news;
  Record(key, tickets_);
}

void Roster::Record(const ModelKey& key, uint64_t ticket) {
  const Catalog::Change add = [news = models_.at(key).news.at(ticket)](wire::Model& record) {
    AddNews(record, news);
    return absl::OkStatus();
  };
  const auto on_recorded = [this, key, ticket](const absl::StatusOr<ModelRecord>& recorded) {
    // The catalog actor restarted.
    if (absl::IsUnavailable(recorded.status())) return Record(key, ticket);
    models_.at(key).news.erase(ticket);
    Announce(key);
  };
  catalog_.Send(&Catalog::Update, key, add, Now() + kMaxTimeout, Then<ModelRecord>(on_recorded));
}

void Roster::Announce(const ModelKey& key, Reply<void> reply) {
  const Model& model = models_.at(key);
  wire::Roster roster;
  std::set<uint64_t> read_lives;
  for (const Client& client : std::views::values(model.clients)) {
    for (const Trainer& trainer : std::views::values(client.trainers)) {
      *roster.add_trainers() = trainer.entry;
    }
    for (const uint64_t life : std::views::keys(client.read_lives)) read_lives.insert(life);
  }
  roster.mutable_read_lives()->Add(read_lives.begin(), read_lives.end());
  for (const wire::Life& news : std::views::values(model.news)) *roster.add_news() = news;
  if (roster.ByteSizeLong() > 0) *roster.mutable_node() = self_;
  catalog_.Send(&Catalog::SetRoster, key, roster, std::move(reply));
  if (!roster.has_node()) models_.erase(key);
}

}  // namespace rdmad::catalog
