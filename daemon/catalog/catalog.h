#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/catalog/consultation.h"
#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/keys.h"
#include "daemon/catalog/mirror.h"
#include "daemon/catalog/removals.h"
#include "daemon/catalog/strays.h"
#include "daemon/catalog/view.h"
#include "daemon/metrics/status_report.h"

namespace rdmad::catalog {

// This node's window on the cluster: members, model records, sealed parts, holdings and rosters.
//
// The catalog is soft state. Every daemon mirrors all of it, and writes a model's record back if
// the store has lost it.
class Catalog final : public Actor {
 public:
  // These run in this actor's turn, so they should only post. Whoever gets a reply from this actor
  // can rely on the changes before it having been posted already.
  struct Listeners {
    std::function<void(const MembersRef&)> on_members;
    std::function<void(const ModelView&)> on_model;
    std::function<void()> on_start;  // This actor has forgotten all that was announced.
  };

  // May run more than once, on ever fresher records. An error cancels the change.
  using Change = std::function<absl::Status(wire::Model&)>;

  Catalog(const Dependencies& deps, std::unique_ptr<KeyValueStore> store, Listeners listeners);

  // The view is confirmed, unless the catalog is out of reach or has yet to settle.
  void Read(const ModelKey& key, Reply<ModelView> reply);

  // As Read, for a reader. Without the catalog, it has peers confirm the view (CURRENT). It also
  // seeks the newest version's holders.
  void Inquire(const ModelKey& key, Reply<ModelView> reply);

  // Answers once those of the version's holders that have lost only the catalog show as strays.
  void Seek(const ModelKey& key, const wire::Version& version, Reply<void> reply);

  // The peers' side of those two.
  void AnswerPeer(const wire::Process& from, const wire::Consult& request,
                  Reply<wire::Response> reply);

  // An empty `name_space`, or `model`, means all of them.
  void List(const std::string& name_space, const std::string& model,
            Reply<std::vector<ModelView>> reply);

  // Answers once the view's serial is no longer `seen_serial`.
  void NextChange(const ModelKey& key, uint64_t seen_serial, Reply<ModelView> reply);

  // The same, or once the holdings are no longer those of `seen`.
  void NextHoldings(const ModelView& seen, Reply<ModelView> reply);

  // Answers with the record that the change was applied to. After DEADLINE_EXCEEDED it may still
  // have been made. A change that ModelView::awaits_ranks rules out is dropped, with no error.
  void Update(const ModelKey& key, Change change, absl::Time deadline, Reply<ModelRecord> reply);

  // A rank's parts reach the store in the order given, or a later version could commit first.
  void Announce(const ModelKey& key, const wire::SealedPart& part);
  void Withdraw(const ModelKey& key, uint64_t part);

  // A serialised wire::Holding, or empty for none.
  void SetHolding(const ModelKey& key, const std::string& holding);

  // This node's views show it at once. The answer comes when other nodes' reads will too.
  void SetRoster(const ModelKey& key, const wire::Roster& roster, Reply<void> reply);

  // What this node is listed as, from now on.
  void SetMember(const wire::Member& member);

  // Answers once the removals that this node has seen will outlast its restart.
  void SaveRemovals(Reply<void> reply) { removals_.Save(std::move(reply)); }

  void Report(Reply<metrics::StatusReport> reply);

 private:
  struct PendingUpdate {
    Change change;
    Reply<ModelRecord> reply;
    Timer deadline;
  };
  struct Announcement {
    wire::SealedPart part;
    bool sent = false;
  };
  struct Model {
    ModelView view;
    uint64_t seen_in_catalog = 0;                        // The last that had its record.
    absl::Time deserted_since = absl::InfiniteFuture();  // A group's, if its nodes have all left.
    bool needs_restoring = false;
    bool being_written = false;
    std::list<PendingUpdate> updates;
    std::list<Announcement> announcements;  // Until the store has them.
    std::vector<Reply<void>> roster_waiters;
  };
  struct PendingRead {
    absl::AnyInvocable<void(bool caught_up) &&> task;
    Timer patience;
  };
  struct Watcher {
    ModelKey key;
    uint64_t seen_serial;
    std::shared_ptr<const HoldingsByNode> seen_holdings;  // Null if they are of no interest.
    Reply<ModelView> reply;
  };

  void OnMirrorChanged(const std::set<std::string>& keys);
  void ReadMember(const MemberKey& key);
  void ReadRecord(Model& model);
  void ReadPart(const PartKey& key);
  template <typename Key, typename ByNode>
  void ReadByNode(const ModelKey& key, const std::vector<std::string>& nodes,
                  std::shared_ptr<const ByNode>& by_node) const;
  void AnnounceNext(Model& model);
  void ConfirmRoster(Model& model);
  void Watch(Watcher watcher);
  void PublishModels(const std::set<ModelKey>& changed);
  void PublishMembers();
  void OnHealthChanged();
  void ClaimName();
  bool IsOurs(const wire::Member& entry) const;
  void WriteNext(Model& model);
  void Write(Model& model, const wire::Model& record, bool for_update);
  void Sweep();
  bool IsDueToGo(Model& model) const;
  void AfterCatchUp(absl::AnyInvocable<void(bool caught_up) &&> task);
  void OnHeard(const ModelKey& key, const Hearing& hearing, Reply<ModelView> reply);
  void SeekNewest(ModelView view, Reply<ModelView> reply);
  void LogMembers();

  Model& ModelAt(const ModelKey& key);
  ModelView ViewOf(const ModelKey& key, bool caught_up = true) const;
  bool AwaitsRanks(const wire::Model& record) const;
  absl::Status Health() const;

  const Dependencies deps_;
  const Listeners listeners_;
  std::map<ModelKey, Model> models_;
  std::vector<Watcher> watchers_;
  uint64_t serial_ = 0;
  std::map<uint64_t, PendingRead> reads_;
  uint64_t reads_started_ = 0;

  wire::Member member_;
  std::map<std::string, wire::Member> stored_members_;
  MembersRef members_ = std::make_shared<Members>();
  MembersRef logged_members_;  // Null until the catalog first settles.
  uint64_t members_serial_ = 0;
  uint64_t claimed_in_session_ = 0;
  bool claiming_ = false;
  std::string logged_health_;
  Timer sweep_;

  Removals removals_;
  Strays strays_;
  Mirror mirror_;
};

}  // namespace rdmad::catalog
