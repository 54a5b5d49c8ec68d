#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/catalog/keys.h"
#include "daemon/catalog/mirror.h"
#include "daemon/catalog/view.h"
#include "daemon/status_report.h"

namespace rdmad {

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

  Catalog(const NodeContext& context, std::unique_ptr<KeyValueStore> store, Listeners listeners);

  // The views include all that was decided before the call, unless the catalog is out of reach.
  void Read(const ModelKey& key, Reply<ModelView> reply);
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

  void Report(Reply<StatusReport> reply);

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
    bool needs_restoring = false;
    bool being_written = false;
    std::list<PendingUpdate> updates;
    std::list<Announcement> announcements;  // Until the store has them.
    std::vector<Reply<void>> roster_waiters;
  };
  struct PendingRead {
    Task task;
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
  void AfterCatchUp(Task task);

  Model& ModelAt(const ModelKey& key);
  ModelView ViewOf(const ModelKey& key) const;
  bool AwaitsRanks(const wire::Model& record) const;
  absl::Status Health() const;

  const NodeContext& context_;
  const Listeners listeners_;
  std::map<ModelKey, Model> models_;
  std::vector<Watcher> watchers_;
  uint64_t serial_ = 0;
  std::map<uint64_t, PendingRead> reads_;
  uint64_t reads_started_ = 0;

  wire::Member member_;
  std::map<std::string, wire::Member> stored_members_;
  MembersRef members_ = std::make_shared<Members>();
  uint64_t members_serial_ = 0;
  uint64_t claimed_in_session_ = 0;
  bool claiming_ = false;
  std::string logged_health_;
  Timer sweep_;

  Mirror mirror_;
};

}  // namespace rdmad
