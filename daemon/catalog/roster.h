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

// Tells the catalog which lives this node's clients take part in, and reports the deaths and first
// readers that this node sees. lives.h draws the conclusions (CURRENT).
class Roster final : public Actor {
 public:
  struct Trainer {
    wire::Roster::Trainer entry;
    wire::Attempt last_push;
    bool mortal = false;    // If its session ends without a Leave, the rank counts as dead.
    uint64_t sequence = 0;  // A lower bound on the sequences of its versions.
  };

  Roster(const ActorRef<Roster>& address, ActorRef<Catalog> catalog, wire::Process self);

  void OnSessionOpened(const SessionInfo& session) { sessions_[session.id]; }
  void OnSessionClosed(SessionId session);

  // Call for every push. If `reply` is pending, it is answered once other nodes can see the
  // trainer.
  void AddTrainer(SessionId session, const ModelKey& model, const Trainer& trainer,
                  Reply<void> reply);

  // Call for every version that a reader is given.
  void AddReader(SessionId session, const ModelKey& model, uint64_t life, uint64_t sequence);

  // Answers once other nodes can see the departure, or after a short timeout.
  void Leave(const v1::LeaveRequest& request, Reply<v1::LeaveResponse> reply);

  void OnModelChanged(const ModelView& view);
  void AnnounceAgain();

 private:
  struct Client {
    std::map<int, Trainer> trainers;          // By rank.
    std::map<uint64_t, uint64_t> read_lives;  // Maps each life to the sequence last read.
  };
  struct Model {
    std::map<SessionId, Client> clients;
    std::map<uint64_t, wire::Life> news;  // Not yet in the record, by ticket.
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
  std::map<SessionId, Departure> sessions_;  // The open sessions.
  std::map<ModelKey, Model> models_;
  uint64_t tickets_ = 0;
};

}  // namespace rdmad::catalog
