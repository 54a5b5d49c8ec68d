#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "daemon/push/dependencies.h"
#include "daemon/push/maxima_hub.h"
#include "daemon/push/push.h"

namespace rdmad::push {

// The pushes of this node's clients: admits them, and passes on what clients and the catalog say.
class Pushes final : public Actor {
 public:
  explicit Pushes(const Dependencies& deps);

  void OnSessionOpened(const SessionInfo& session);
  void OnSessionClosed(SessionId session);

  void Begin(PushSpec spec, Reply<v1::BeginPushResponse> reply);
  void ShareMaxima(const v1::ShareMaximaRequest& request, Reply<v1::ShareMaximaResponse> reply);
  void WaitMaxima(SessionId session, uint64_t push, uint32_t batch, absl::Duration wait,
                  Reply<v1::WaitMaximaResponse> reply);
  void End(const v1::EndPushRequest& request, Reply<v1::EndPushResponse> reply);
  void Wait(SessionId session, uint64_t push, absl::Duration wait,
            Reply<v1::WaitCommitResponse> reply);

  // From any rank's node.
  void PoolMaxima(const wire::Process& from, wire::PoolMaxima request, Reply<wire::Response> reply);

  void OnModelChanged(const catalog::ModelView& view);
  void OnMembersChanged(const catalog::MembersRef& members);
  void AnnounceAgain();
  void Drain() { draining_ = true; }

  void Report(Reply<metrics::StatusReport> reply);

 private:
  struct Session {
    std::string client;
    uint32_t uid = 0;
    absl::Time opened;
    std::set<uint64_t> pushes;
    std::set<uint64_t> decided;  // A subset of `pushes`.
  };

  // A model that this node has pushes of.
  struct Model {
    Model(Pushes& owner, const ModelKey& key);

    SealedParts parts;
    std::map<uint64_t, Push*> pushes;
  };

  // A model's latest abort. A rank that was already connected, but pushes late, must hear of the
  // abort too, instead of starting a new attempt that nobody will join.
  struct RecentAbort {
    wire::Outcome outcome;
    absl::Time seen;
    std::set<int> told_ranks;
  };

  void OnFinished(uint64_t id);
  void OnParts(const ModelKey& model, const catalog::TopicNews& news);
  absl::StatusOr<wire::Attempt> Admit(const PushSpec& spec, const wire::Life& life,
                                      const catalog::ModelView& view,
                                      const std::vector<wire::Attempt>& sealed);
  absl::Status TellOfRecentAbort(const PushSpec& spec, const wire::Attempt& attempt,
                                 const catalog::ModelView& view,
                                 const std::vector<wire::Attempt>& sealed);
  void NoteAbort(const catalog::ModelView& view, const std::vector<Push*>& undecided);
  absl::StatusOr<Push*> Find(SessionId session, uint64_t push);

  // Sorted by version, which is the order in which they must commit.
  std::vector<Push*> Undecided(const ModelKey& model) const;

  const Dependencies deps_;
  std::map<SessionId, Session> sessions_;
  catalog::MembersRef members_ = std::make_shared<catalog::Members>();
  std::map<ModelKey, Model> models_;
  std::map<uint64_t, std::unique_ptr<Push>> pushes_;
  // Every push that is preparing, and some that have since moved on.
  std::set<uint64_t> preparing_;
  std::map<ModelKey, RecentAbort> recent_aborts_;
  parts::Demands demands_;
  MaximaHub hub_{deps_};
  bool draining_ = false;
};

}  // namespace rdmad::push
