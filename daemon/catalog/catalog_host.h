#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/rpc/peer.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {

// The built-in catalog: an in-memory key-value store, which does not interpret what it stores.
//
// Every daemon has one. With --join, it serves only once its own daemon's call to the --join
// address has arrived here. So a node learns that it is the host without guessing about names or
// NAT.
class CatalogHost final : public Actor {
 public:
  struct Dependencies {
    ActorRef<CatalogHost> catalog_host;

    wire::Process self;

    std::string address;  // The first address that peers are given (see Reachability), or empty.
    std::string join;     // The catalog's address, or etcd's URL. Empty to host it here.

    bool IsSelf(const wire::Process& process) const { return rpc::IsSameProcess(process, self); }
  };

  explicit CatalogHost(const Dependencies& deps);

  void Open(const wire::Process& from, const wire::OpenSession& request,
            Reply<wire::Response> reply);
  void Write(const wire::Process& from, const wire::Write& request, Reply<wire::Response> reply);
  void Watch(const wire::Process& from, const wire::Watch& request, Reply<wire::Response> reply);
  void Follow(const wire::Process& from, const wire::Follow& request, Reply<wire::Response> reply);
  void Scan(const wire::Process& from, const wire::Scan& request, Reply<wire::Response> reply);
  void Hold(const wire::Process& from, const wire::Lifeline& request, Reply<wire::Response> reply);

 private:
  struct Entry {
    // Absent for a deleted shared key, whose entry stays until every session has seen the deletion.
    std::optional<std::string> value;
    uint64_t revision = 0;
    uint64_t session = 0;  // Of a leased key.
  };
  struct Session {
    absl::Time expires;
    uint64_t seen_revision = 0;
    Reply<wire::Response> lifeline;
    Reply<wire::Response> watch;
    absl::Time watch_until;
    uint64_t awaited_revision = 0;  // Changes up to this revision are sent without delay.

    std::map<std::string, uint64_t> topics;  // Maps each topic to the serial of its last Follow.
    // The changed keys of followed topics that the session has yet to see, by revision, each once.
    // A topic's own name marks the start of a full listing of that topic.
    std::map<uint64_t, std::string> unseen;
    std::map<std::string, uint64_t> unseen_at;

    void MarkUnseen(const std::string& key, uint64_t revision);
  };

  absl::StatusOr<Session*> Renew(uint64_t id);
  void Set(const std::string& key, std::optional<std::string> value, uint64_t session);
  void TellLater(bool is_shared);
  void TellAll();
  void TellFollowers();
  uint64_t Tell(Session& session);
  void AnswerIfAwaited(Session& session);
  void AnswerWatch(Session& session);
  void Describe(const std::string& key, wire::Changes::Change& change) const;
  void Tick();
  void EndSessions();
  void ForgetSeenDeletions();

  const Dependencies deps_;
  const uint64_t catalog_id_;
  std::optional<absl::Time> hosting_since_;
  uint64_t revision_ = 1;         // Starts at 1, so that only a first watch has `after` zero.
  uint64_t shared_revision_ = 1;  // Of the last change to a shared key.
  uint64_t compacted_revision_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<uint64_t, std::string> keys_by_revision_;  // The shared keys.
  std::map<uint64_t, Session> sessions_;
  std::set<std::pair<std::string, uint64_t>> followers_;  // Topics, with their sessions.
  std::set<uint64_t> untold_;                             // Sessions whose topics have changed.
  Timer tick_;
  std::optional<Timer> telling_all_;
  std::optional<Timer> telling_followers_;
};

}  // namespace rdmad::catalog
