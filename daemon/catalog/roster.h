#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/catalog/view.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {

class Catalog;

// Keeps the catalog told of the lives that this node's clients take part in, and of the deaths and
// first readers that it sees. lives.h draws the conclusions (CURRENT).
class Roster final : public Actor {
 public:
  struct Trainer {
    wire::Roster::Trainer entry;
    wire::Attempt last_push;
    bool mortal = false;    // It has died if its session ends with no Leave.
    uint64_t sequence = 0;  // The least that its versions can have.
  };

  Roster(const ActorRef<Roster>& address, ActorRef<Catalog> catalog, wire::Process self);

  void OnSessionOpened(const SessionInfo& session) { sessions_[session.id]; }
  void OnSessionClosed(SessionId session);

  // For every push. If `reply` is waited for, it is answered once other nodes can know.
  void AddTrainer(SessionId session, const ModelKey& model, const Trainer& trainer,
                  Reply<void> reply);

  // For every version that a reader is given.
  void AddReader(SessionId session, const ModelKey& model, uint64_t life, uint64_t sequence);

  // Answers once other nodes can know, or after a moment.
  void Leave(const v1::LeaveRequest& request, Reply<v1::LeaveResponse> reply);

  void OnModelChanged(const ModelView& view);
  void AnnounceAgain();

 private:
  struct Client {
    std::map<int, Trainer> trainers;          // By rank.
    std::map<uint64_t, uint64_t> read_lives;  // To the sequence of the last version read.
  };
  struct Model {
    std::map<SessionId, Client> clients;
    std::map<uint64_t, wire::Life> news;  // On its way to the record, by ticket.
    uint64_t removed_through = 0;
  };
  struct Departure {
    Reply<v1::LeaveResponse> reply;
    Timer patience;
  };

  void Rest(const v1::LeaveRequest& request);
  std::vector<ModelKey> Drop(SessionId session, bool died);
  void Tell(const ModelKey& key, const wire::Life& news);
  void Record(const ModelKey& key, uint64_t ticket);
  void Announce(const ModelKey& key, Reply<void> reply = {});

  const ActorRef<Catalog> catalog_;
  const wire::Process self_;
  std::map<SessionId, Departure> sessions_;  // Those that are open.
  std::map<ModelKey, Model> models_;
  uint64_t tickets_ = 0;
};

}  // namespace rdmad::catalog
