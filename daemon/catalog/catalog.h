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
#include "daemon/catalog/topics.h"
#include "daemon/catalog/view.h"
#include "daemon/metrics/status_report.h"

namespace rdmad::catalog {

// How long a removed model's record stays, so that nodes which were away hear of the removal. Jobs
// that name every tensor of every step would otherwise fill the catalog (BOUNDED).
inline constexpr uint64_t kRemovalMemoryMicros = uint64_t{600} * 1'000'000;

// This node's view of the cluster. It mirrors what every node needs: members, models' records and
// rosters. Data that changes for each rank or reader at each step is kept in *topics*: sealed
// parts, holdings, and groups' records and votes. A topic is mirrored only while something here
// follows it.
//
// The catalog is soft state. If the key-value store loses a record, any daemon that mirrors the
// record writes it back.
class Catalog final : public Actor {
 public:
  // These run as part of this actor, so they should only post messages. They are called for a
  // change before any reply that reflects the change.
  struct Listeners {
    std::function<void(const MembersRef&)> on_members;
    std::function<void(const ModelView&)> on_model;
    // The actor has started afresh, and has forgotten earlier announcements.
    std::function<void()> on_start;
  };

  // Edits a record. It may run more than once, each time on a newer record. An error cancels the
  // change.
  using Change = std::function<absl::Status(wire::Model&)>;

  Catalog(const Dependencies& deps, std::unique_ptr<KeyValueStore> store, Listeners listeners);

  // The view is confirmed, unless the catalog is out of reach or has yet to settle.
  void Read(const ModelKey& key, Reply<ModelView> reply);

  // As Read, for a reader. If the catalog is unreachable, peers confirm the view instead (CURRENT).
  // Also calls Seek for the newest version.
  void Inquire(const ModelKey& key, Reply<ModelView> reply);

  // Looks for the version's holders that are alive but cut off from the catalog. Answers once any
  // such holders appear in the view as strays.
  void Seek(const ModelKey& key, const wire::Version& version, Reply<void> reply);

  // Answers a peer's Inquire or Seek.
  void AnswerPeer(const wire::Process& from, const wire::Consult& request,
                  Reply<wire::Response> reply);

  // As Read, with the holdings. If the catalog is unreachable, asks every member for its holding.
  // The cost grows with the number of nodes, so a pull calls this only after a holder has failed.
  void ReadHoldings(const ModelKey& key, Reply<ModelView> reply);

  // The attempts that have a sealed part now.
  void ListSealedAttempts(const ModelKey& key, Reply<std::vector<wire::Attempt>> reply);

  // An empty `name_space`, or `model`, means all of them. The views have the holdings, though
  // without the catalog only this node's.
  void List(const std::string& name_space, const std::string& model,
            Reply<std::vector<ModelView>> reply);

  // Answers once the view's serial differs from `seen_serial`.
  void NextChange(const ModelKey& key, uint64_t seen_serial, Reply<ModelView> reply);

  // For a Follower.
  void Follow(const std::string& topic, bool afresh, std::function<void(TopicNews)> tell,
              Reply<void> ended);

  // Applies `change` by compare-and-swap, and answers with the record as it was before. After
  // DEADLINE_EXCEEDED the change may still have been made. A change that ModelView::awaits_ranks
  // rules out is dropped, with no error.
  void Update(const ModelKey& key, Change change, absl::Time deadline, Reply<ModelRecord> reply);

  // Publishes a sealed part. One rank's parts reach the store in the order of the calls, since
  // otherwise a later version could commit first.
  void Announce(const ModelKey& key, const wire::SealedPart& part);
  void Withdraw(const ModelKey& key, uint64_t part);

  // A serialised wire::Holding, or empty for none.
  void SetHolding(const ModelKey& key, const std::string& holding);

  // A serialised wire::Vote, or empty for none.
  void SetVote(const VoteKey& key, const std::string& vote);

  // This node's views show the roster at once. The answer comes when other nodes' reads will too.
  void SetRoster(const ModelKey& key, const wire::Roster& roster, Reply<void> reply);

  // Changes this node's entry in the list of members.
  void SetMember(const wire::Member& member);

  // Answers once the removals that this node has seen are saved, so that they survive its restart.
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
    uint64_t seen_in_catalog = 0;  // The ID of the last catalog that had this record.
    bool needs_restoring = false;
    bool being_written = false;
    std::list<PendingUpdate> updates;
    std::list<Announcement> announcements;  // Until the store has them.
    std::vector<Reply<void>> roster_waiters;
  };
  // A group whose topic this node follows.
  struct GroupUse {
    bool recent = false;   // It has been asked about since the last Prune.
    bool changed = false;  // This node has asked to change its record.
  };
  // Callers of ReadHoldings share one read, but each needs a read that starts after its call.
  struct HoldingsReads {
    std::vector<Reply<ModelView>> present;
    std::vector<Reply<ModelView>> next;
  };
  struct PendingRead {
    absl::AnyInvocable<void(bool caught_up) &&> task;
    Timer patience;
  };
  struct Watcher {
    uint64_t seen_serial;
    Reply<ModelView> reply;
  };
  using Watchers = std::map<ModelKey, std::vector<Watcher>>;

  void OnMirrorChanged(const std::set<std::string>& keys);
  void OnFlushed(const std::string& text);
  void ReadMember(const MemberKey& key);
  void ReadRecord(Model& model);
  void ReadRosters(Model& model, const std::vector<std::string>& nodes);
  void UseGroup(const ModelKey& key);
  void AnnounceNext(Model& model);
  void ConfirmRoster(Model& model);
  Watchers::iterator Wake(Watchers::iterator watchers);
  void PublishModels(const std::set<ModelKey>& changed);
  void PublishMembers();
  void OnHealthChanged();
  void ClaimName();
  bool IsOurs(const wire::Member& entry) const;
  void WriteNext(Model& model);
  size_t AddLaterUpdates(Model& model, wire::Model& record);
  void Write(Model& model, const wire::Model& record, size_t updates);
  void AfterCatchUp(const ModelKey& key, absl::AnyInvocable<void(bool caught_up) &&> task);

  void StartHoldingsRead(const ModelKey& key);
  void AskPeersForHoldings(const ModelKey& key);
  void EndHoldingsRead(const ModelKey& key, HoldingsByNode holdings, bool caught_up);
  ModelView WithHoldings(ModelView view, HoldingsByNode holdings) const;

  void Prune();
  void Sweep();
  void SweepModels(const Entries& parts);
  void SweepGroups(const Entries& groups);
  bool IsDueToGo(const Model& model) const;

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
  std::map<ModelKey, GroupUse> groups_;
  Watchers watchers_;
  std::map<ModelKey, HoldingsReads> holdings_reads_;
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
  std::map<ModelKey, absl::Time> deserted_since_;  // Groups whose nodes have all left.
  Timer prune_;
  Timer sweep_;

  Removals removals_;
  Strays strays_;
  Mirror mirror_;
  Topics topics_{mirror_};
};

}  // namespace rdmad::catalog
