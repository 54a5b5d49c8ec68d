// Besides the catalog's own keys, the root has two kinds of key:
//
//   head           Holds the catalog's ID. Every write of a shared key also rewrites the head,
//                  so the head's revision is the last that the shared keys' watch will see.
//                  etcd's global revision cannot serve, since unrelated keys advance it too.
//   session/LEASE  Rewritten for each session. Every write is conditional on its revision, so an
//                  abandoned write cannot land later, as from an etcd member that was paused.
//
// Each topic has its own watch, and etcd does not order one watch against another. So a topic's
// changes are held back until the head has been read, and the shared keys' watch has reached the
// head's revision.
//
// Any error ends the session. The next session tries the next member, keeps the lease if it is
// still alive, and reads everything afresh. That also handles compaction, and an etcd that has lost
// data.

#include "daemon/catalog/etcd_store.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "daemon/catalog/entries.h"
#include "daemon/catalog/keys.h"
#include "daemon/wire/etcd.pb.h"

namespace rdmad::catalog {
namespace {

// The sum of these two is well under kSessionLifetime, so a hung member does not cost the lease.
constexpr absl::Duration kRenewInterval = absl::Seconds(2);
constexpr absl::Duration kEtcdCallTimeout = absl::Seconds(3);

constexpr absl::Duration kPageTimeout = absl::Seconds(10);
constexpr absl::Duration kRevokeTimeout = absl::Seconds(1);
constexpr int kKeysInPage = 256;

constexpr const char* kRange = "/etcdserverpb.KV/Range";
constexpr const char* kTxn = "/etcdserverpb.KV/Txn";
constexpr const char* kGrant = "/etcdserverpb.Lease/LeaseGrant";
constexpr const char* kRenew = "/etcdserverpb.Lease/LeaseKeepAlive";
constexpr const char* kRevoke = "/etcdserverpb.Lease/LeaseRevoke";

etcd::Txn::Condition& Require(etcd::Txn& txn, const std::string& key,
                              etcd::Txn::Condition::Target target) {
  etcd::Txn::Condition& condition = *txn.add_conditions();
  condition.set_key(key);
  condition.set_target(target);
  return condition;
}

void RequireRevision(etcd::Txn& txn, const std::string& key, int64_t revision) {
  Require(txn, key, etcd::Txn::Condition::MOD_REVISION).set_mod_revision(revision);
}

void Put(etcd::Txn& txn, const std::string& key, std::string value, int64_t lease = 0) {
  etcd::Txn::Put& put = *txn.add_then_steps()->mutable_put();
  put.set_key(key);
  put.set_value(std::move(value));
  put.set_lease(lease);
}

template <typename Change>
void PutOrErase(etcd::Txn& txn, const std::string& key, Change& change, int64_t lease) {
  if (change.has_value()) return Put(txn, key, std::move(*change.mutable_value()), lease);
  txn.add_then_steps()->mutable_erase()->set_key(key);
}

etcd::Range PageOf(const std::string& from, const std::string& end, int64_t revision) {
  etcd::Range range;
  range.set_key(from);
  range.set_end(end);
  range.set_limit(kKeysInPage);
  range.set_revision(revision);
  return range;
}

// The key at which the next page starts, or empty if `found` is the last page.
std::string NextPageAfter(const etcd::Entries& found) {
  return found.more() && !found.entries().empty() ? found.entries().rbegin()->key() + '\0' : "";
}

std::string WatchOf(const std::string& from, const std::string& end, int64_t after) {
  etcd::Watch watch;
  watch.mutable_create()->set_key(from);
  watch.mutable_create()->set_end(end);
  watch.mutable_create()->set_start_revision(after + 1);
  return watch.SerializeAsString();
}

absl::Status CheckWatch(const etcd::Events& batch) {
  if (batch.compact_revision() != 0) {
    return Unavailable("it has compacted changes that this node had yet to see");
  }
  if (batch.canceled()) return Unavailable("it ended the watch: %s", batch.cancel_reason());
  return absl::OkStatus();
}

// FirstOf and ReadBy return an empty entry, with revision zero, for an absent key.
const etcd::Entry& FirstOf(const etcd::Entries& found) {
  return found.entries().empty() ? etcd::Entry::default_instance() : found.entries(0);
}

const etcd::Entry& ReadBy(const etcd::TxnResult& result, int step) {
  return step < result.steps_size() ? FirstOf(result.steps(step).range())
                                    : etcd::Entry::default_instance();
}

bool Says(const absl::Status& error, const char* text) {
  return absl::StrContains(error.message(), text);
}

// "larger than max" comes from etcd's gRPC server, for a request that is far too large.
bool IsTooLarge(const absl::Status& error) {
  return Says(error, "request is too large") || Says(error, "larger than max");
}

std::string Advise(const absl::Status& error) {
  if (Says(error, "database space exceeded")) {
    return "etcd is full; compact and defragment it, disarm its alarm, and set its "
           "--auto-compaction-retention";
  }
  if (Says(error, "permission denied") || Says(error, "user name is empty")) {
    return absl::StrCat(error.message(),
                        "; give --etcd-tls-dir the certificate of a user who may write the prefix");
  }
  return std::string(error.message());
}

class EtcdStore final : public KeyValueStore, private Activity {
 public:
  EtcdStore(const Dependencies& deps, rpc::EtcdClient& client, std::vector<HostPort> members,
            std::string root)
      : Activity(deps.catalog.mailbox()),
        client_(client),
        members_(std::move(members)),
        root_(std::move(root)),
        shared_end_(root_ + kTopicMark),
        head_key_(root_ + "head"),
        member_(runtime().Random() % members_.size()) {}

  ~EtcdStore() override {
    if (lease_.id() == 0) return;
    if (connection_ == nullptr) connection_ = client_.Connect(members_[member_]);
    connection_->Call(kRevoke, lease_.SerializeAsString(), kRevokeTimeout, {});
  }

  void Open(wire::OpenSession /*request*/, Reply<wire::SessionOpened> reply) override {
    EndSession(Unavailable("the catalog session has ended"));
    opened_ = std::move(reply);
    connection_ = client_.Connect(members_[member_]);
    if (lease_.id() == 0) return FindCatalog(0);
    Call<etcd::Lease>(kRenew, lease_, [this](const etcd::Lease& renewed) {
      if (renewed.seconds() <= 0) lease_.Clear();
      FindCatalog(0);
    });
  }

  void Write(wire::Write request, Reply<wire::Written> reply) override {
    if (!session_.ok()) return reply(session_);
    const std::string key = root_ + request.key();
    etcd::Txn txn = InThisCatalog();
    RequireRevision(txn, SessionKey(), opened_at_);
    if (request.has_if_revision()) {
      RequireRevision(txn, key, static_cast<int64_t>(request.if_revision()));
    }
    const int64_t lease = request.leased() ? lease_.id() : 0;
    PutOrErase(txn, key, request, lease);
    for (wire::Write::Extra& extra : *request.mutable_extras()) {
      PutOrErase(txn, root_ + extra.key(), extra, lease);
    }
    if (TopicOf(request.key()).empty()) Put(txn, head_key_, absl::StrCat(catalog_));
    txn.add_else_steps()->mutable_range()->set_key(head_key_);
    txn.add_else_steps()->mutable_range()->set_key(SessionKey());

    const uint64_t id = ++calls_;
    writes_[id] = std::move(reply);
    connection_->Call(kTxn, txn.SerializeAsString(), kEtcdCallTimeout,
                      Then<std::string>([this, id](const absl::StatusOr<std::string>& answer) {
                        OnWritten(id, answer);
                      }));
  }

  void Watch(wire::Watch request, Reply<wire::Changes> reply) override {
    if (!session_.ok()) return reply(session_);
    if (!request.has_after()) return ReadHead(std::move(reply));
    changes_ = std::move(reply);
    Deliver();
    if (std::exchange(reading_, true)) return;
    if (!unread_from_.empty()) return ReadPage();
    if (watch_ != nullptr) return watch_->Next(ExpectEvents());
    watch_ = connection_->Watch(WatchOf(root_, shared_end_, opened_at_), ExpectEvents());
  }

  void Follow(wire::Follow request, Reply<bool> reply) override {
    if (!session_.ok()) return reply(session_);
    for (const std::string& name : request.topics()) {
      topics_.erase(name);
      if (request.stop()) continue;
      Topic& topic = topics_.try_emplace(name, mailbox()).first->second;
      topic.prefix = root_ + name;
      wire::Changes::Change& start = *topic.contents.add_changes();
      start.set_key(name);
      start.set_follow(request.serial());
      ReadTopic(topic, topic.prefix, /*revision=*/0);
    }
    reply(true);
  }

  void Scan(wire::Scan request, Reply<wire::Changes> reply) override {
    if (!session_.ok()) return reply(session_);
    const std::string from = root_ + std::max(request.prefix(), request.after()) + '\0';
    const uint64_t id = ++calls_;
    reads_[id] = std::move(reply);
    const auto on_page = [this, id](const etcd::Entries& found) {
      wire::Changes page;
      for (const etcd::Entry& entry : found.entries()) Add(entry, /*deleted=*/false, page);
      page.set_more(found.more());
      reads_.extract(id).mapped()(std::move(page));
    };
    Call<etcd::Entries>(kRange, PageOf(from, EndOf(root_ + request.prefix()), /*revision=*/0),
                        on_page, kPageTimeout);
  }

 private:
  // Destroying a topic drops the answers that are on their way to it.
  struct Topic : Activity {
    using Activity::Activity;

    std::string prefix;
    wire::Changes contents;  // Filled during the first read.
    std::unique_ptr<rpc::EtcdWatch> watch;
  };
  struct HeldNews {
    int64_t head_revision = 0;
    wire::Changes page;
  };

  static absl::Status NotEtcd() { return Unavailable("its answer is not etcd's"); }
  static absl::Status LostCatalog() { return Unavailable("it has lost the catalog's keys"); }
  static absl::Status LostLease() { return Unavailable("this node's lease has ended"); }

  std::string SessionKey() const { return absl::StrCat(root_, "session/", absl::Hex(lease_.id())); }
  bool IsOurs(const etcd::Entry& head) const { return head.value() == absl::StrCat(catalog_); }

  etcd::Txn InThisCatalog() const {
    etcd::Txn txn;
    Require(txn, head_key_, etcd::Txn::Condition::VALUE).set_value(absl::StrCat(catalog_));
    return txn;
  }

  template <typename Response, typename Handler>
  Reply<std::string> Expect(const Activity& asker, Handler handler) {
    return asker.Then<std::string>(
        [this, handler = std::move(handler)](const absl::StatusOr<std::string>& bytes) {
          if (!bytes.ok()) return OnError(bytes.status());
          Response response;
          if (!response.ParseFromString(*bytes)) return OnError(NotEtcd());
          handler(response);
        });
  }

  template <typename Response, typename Handler>
  void Call(const char* method, const google::protobuf::MessageLite& request, Handler handler,
            absl::Duration timeout = kEtcdCallTimeout) {
    connection_->Call(method, request.SerializeAsString(), timeout,
                      Expect<Response>(*this, std::move(handler)));
  }

  void OnWritten(uint64_t id, const absl::StatusOr<std::string>& answer) {
    if (IsTooLarge(answer.status())) {
      return writes_.extract(id).mapped()(InvalidArgument(
          "the model's record is too large for etcd; keep fewer versions (--keep), or raise "
          "etcd's --max-request-bytes"));
    }
    if (!answer.ok()) return OnError(answer.status());
    etcd::TxnResult result;
    if (!result.ParseFromString(*answer)) return OnError(NotEtcd());
    const etcd::Entry& head = ReadBy(result, 0);
    if (!result.succeeded()) {
      if (!IsOurs(head)) return OnError(LostCatalog());
      if (ReadBy(result, 1).mod_revision() != opened_at_) return OnError(LostLease());
    }
    wire::Written written;
    written.set_applied(result.succeeded());
    written.set_revision(result.succeeded() ? result.header().revision() : head.mod_revision());
    writes_.extract(id).mapped()(std::move(written));
  }

  // ---- The session

  // Starts a new catalog if the head's revision is `replace_revision`, where zero means absent.
  // Reads the head in either case.
  void FindCatalog(int64_t replace_revision) {
    etcd::Txn txn;
    RequireRevision(txn, head_key_, replace_revision);
    Put(txn, head_key_, absl::StrCat(runtime().Random() | 1));
    txn.add_else_steps()->mutable_range()->set_key(head_key_);
    txn.add_then_steps()->mutable_range()->set_key(head_key_);
    Call<etcd::TxnResult>(kTxn, txn, [this](const etcd::TxnResult& result) {
      OnHead(ReadBy(result, result.succeeded() ? 1 : 0), /*is_new=*/result.succeeded());
    });
  }

  void OnHead(const etcd::Entry& head, bool is_new) {
    uint64_t catalog = 0;
    const bool parsed = absl::SimpleAtoi(head.value(), &catalog) && catalog != 0;
    // etcd was restored from a backup. The catalog needs a new ID, or else its old records would
    // override the daemons' newer copies.
    const bool went_back = catalog == catalog_ && head.mod_revision() < head_revision_;
    if (!parsed || went_back) {
      return is_new ? OnError(LostCatalog()) : FindCatalog(head.mod_revision());
    }
    // Use a new lease in a new catalog. The old lease may hold keys there that were since
    // withdrawn.
    if (std::exchange(catalog_, catalog) != catalog) lease_.Clear();
    head_revision_ = head.mod_revision();
    if (lease_.id() != 0) return BeginSession();
    etcd::Grant grant;
    grant.set_seconds(absl::ToInt64Seconds(kSessionLifetime));
    Call<etcd::Lease>(kGrant, grant, [this](const etcd::Lease& granted) {
      lease_.set_id(granted.id());
      BeginSession();
    });
  }

  void BeginSession() {
    etcd::Txn txn = InThisCatalog();
    Put(txn, SessionKey(), "", lease_.id());
    Call<etcd::TxnResult>(kTxn, txn, [this](const etcd::TxnResult& result) {
      if (!result.succeeded()) return OnError(LostCatalog());
      session_ = absl::OkStatus();
      opened_at_ = result.header().revision();
      unread_from_ = root_;
      errors_.clear();
      RenewLater();

      wire::SessionOpened opened;
      opened.set_session(runtime().Random() | 1);
      opened.set_catalog(catalog_);
      // Always settle: etcd may have only just come back, with other nodes yet to return.
      opened.set_settle_ms(absl::ToInt64Milliseconds(kSettleTime));
      opened_(std::move(opened));
    });
  }

  void RenewLater() {
    renewal_ = After(kRenewInterval, [this] {
      Call<etcd::Lease>(kRenew, lease_, [this](const etcd::Lease& renewed) {
        if (renewed.seconds() <= 0) return OnError(LostLease());
        RenewLater();
      });
    });
  }

  // The error lists each member's latest failure, so that its text is stable while the members are
  // tried in turn.
  void OnError(const absl::Status& error) override {
    errors_[members_[member_].ToString()] = Advise(error);
    member_ = (member_ + 1) % members_.size();
    EndSession(Unavailable("%s", absl::StrJoin(errors_, ". ", absl::PairFormatter(": "))));
  }

  void EndSession(const absl::Status& cause) {
    ForgetCallbacks();
    topics_.clear();
    watch_.reset();
    connection_.reset();
    reading_ = ordering_ = false;
    shared_revision_ = 0;
    unordered_.Clear();
    held_.clear();
    outbox_.clear();
    session_ = cause;
    for (auto& [id, reply] : std::exchange(writes_, {})) reply(session_);
    for (auto& [id, reply] : std::exchange(reads_, {})) reply(session_);
    opened_(session_);
    changes_(session_);
  }

  // ---- Reading

  void ReadHead(Reply<wire::Changes> reply) {
    etcd::Range range;
    range.set_key(head_key_);
    const uint64_t id = ++calls_;
    reads_[id] = std::move(reply);
    Call<etcd::Entries>(kRange, range, [this, id](const etcd::Entries& found) {
      if (!IsOurs(FirstOf(found))) return OnError(LostCatalog());
      wire::Changes now;
      now.set_revision(FirstOf(found).mod_revision());
      reads_.extract(id).mapped()(std::move(now));
    });
  }

  void ReadPage() {
    const auto on_page = [this](const etcd::Entries& found) {
      wire::Changes page;
      for (const etcd::Entry& entry : found.entries()) Add(entry, /*deleted=*/false, page);
      unread_from_ = NextPageAfter(found);
      page.set_revision(opened_at_);
      page.set_more(!unread_from_.empty());
      OnSharedNews(std::move(page));
    };
    Call<etcd::Entries>(kRange, PageOf(unread_from_, shared_end_, opened_at_), on_page,
                        kPageTimeout);
  }

  Reply<std::string> ExpectEvents() {
    return Expect<etcd::Events>(*this, [this](const etcd::Events& batch) { OnEvents(batch); });
  }

  void OnEvents(const etcd::Events& batch) {
    if (const absl::Status open = CheckWatch(batch); !open.ok()) return OnError(open);
    if (batch.events().empty()) return watch_->Next(ExpectEvents());
    wire::Changes page;
    for (const etcd::Events::Event& event : batch.events()) {
      const etcd::Entry& entry = event.entry();
      if (entry.key() == head_key_ && !IsOurs(entry)) return OnError(LostCatalog());
      if (event.deleted() && entry.key() == SessionKey()) return OnError(LostLease());
      Add(entry, event.deleted(), page);
      page.set_revision(entry.mod_revision());
    }
    OnSharedNews(std::move(page));
  }

  void OnSharedNews(wire::Changes page) {
    reading_ = false;
    if (!page.more()) shared_revision_ = static_cast<int64_t>(page.revision());
    outbox_.push_back(std::move(page));
    Deliver();
  }

  void Deliver() {
    for (; !held_.empty() && held_.front().head_revision <= shared_revision_; held_.pop_front()) {
      outbox_.emplace_back(std::move(held_.front().page)).set_revision(shared_revision_);
    }
    if (outbox_.empty() || !changes_.pending()) return;
    changes_(std::move(outbox_.front()));
    outbox_.pop_front();
  }

  // ---- Topics

  // Reads the topic from key `from` on, at `revision`. Zero means the latest.
  void ReadTopic(Topic& topic, const std::string& from, int64_t revision) {
    const auto on_page = [this, &topic, revision](const etcd::Entries& found) {
      const int64_t read_at = revision != 0 ? revision : found.header().revision();
      for (const etcd::Entry& entry : found.entries())
        Add(entry, /*deleted=*/false, topic.contents);
      if (const std::string next = NextPageAfter(found); !next.empty()) {
        return ReadTopic(topic, next, read_at);
      }
      topic.watch = connection_->Watch(WatchOf(topic.prefix, EndOf(topic.prefix), read_at),
                                       ExpectEvents(topic));
      unordered_.MergeFrom(std::exchange(topic.contents, {}));
      Order();
    };
    connection_->Call(kRange, PageOf(from, EndOf(topic.prefix), revision).SerializeAsString(),
                      kPageTimeout, Expect<etcd::Entries>(topic, on_page));
  }

  Reply<std::string> ExpectEvents(Topic& topic) {
    return Expect<etcd::Events>(topic, [this, &topic](const etcd::Events& batch) {
      if (const absl::Status open = CheckWatch(batch); !open.ok()) return OnError(open);
      for (const etcd::Events::Event& event : batch.events()) {
        Add(event.entry(), event.deleted(), unordered_);
      }
      topic.watch->Next(ExpectEvents(topic));
      Order();
    });
  }

  // Holds topics' changes until the shared keys have caught up. One read of the head serves all the
  // changes that arrived before the read began.
  void Order() {
    if (unordered_.changes().empty() || std::exchange(ordering_, true)) return;
    auto on_head = [this, page = std::exchange(unordered_, {})](
                       const absl::StatusOr<wire::Changes>& head) mutable {
      if (!head.ok()) return;
      ordering_ = false;
      held_.push_back(
          {std::max(static_cast<int64_t>(head->revision()), opened_at_), std::move(page)});
      Deliver();
      Order();
    };
    ReadHead(Then<wire::Changes>(std::move(on_head)));
  }

  void Add(const etcd::Entry& entry, bool deleted, wire::Changes& page) {
    if (entry.key() == head_key_) head_revision_ = entry.mod_revision();
    absl::string_view key = entry.key();
    if (!absl::ConsumePrefix(&key, root_) || key == "head" || absl::StartsWith(key, "session/")) {
      return;
    }
    wire::Changes::Change& change = *page.add_changes();
    change.set_key(std::string(key));
    change.set_revision(entry.mod_revision());
    if (!deleted) change.set_value(entry.value());
  }

  rpc::EtcdClient& client_;
  const std::vector<HostPort> members_;
  const std::string root_;
  const std::string shared_end_;  // The first key after the shared ones.
  const std::string head_key_;

  size_t member_;
  // The latest error by member, since a session last began.
  std::map<std::string, std::string> errors_;
  uint64_t catalog_ = 0;
  int64_t head_revision_ = 0;  // The last that was seen.
  etcd::LeaseId lease_;

  std::unique_ptr<rpc::EtcdConnection> connection_;
  absl::Status session_ = Unavailable("still connecting");
  int64_t opened_at_ = 0;    // The revision of the session's key, and of the first read.
  std::string unread_from_;  // Where the first read continues. Empty once it is complete.
  std::unique_ptr<rpc::EtcdWatch> watch_;  // Of the shared keys.
  bool reading_ = false;                   // A page or an event of shared keys is on its way.
  // The revision that the shared keys have reached. Zero during the first read.
  int64_t shared_revision_ = 0;
  Timer renewal_;

  // A topic's changes pass through these members in order.
  std::map<std::string, Topic> topics_;
  wire::Changes unordered_;
  bool ordering_ = false;
  std::deque<HeldNews> held_;
  std::deque<wire::Changes> outbox_;

  Reply<wire::SessionOpened> opened_;
  Reply<wire::Changes> changes_;
  uint64_t calls_ = 0;
  std::map<uint64_t, Reply<wire::Written>> writes_;
  std::map<uint64_t, Reply<wire::Changes>> reads_;
};

}  // namespace

std::unique_ptr<KeyValueStore> NewEtcdStore(const Dependencies& deps, rpc::EtcdClient& client,
                                            std::vector<HostPort> members, std::string root) {
  return std::make_unique<EtcdStore>(deps, client, std::move(members), std::move(root));
}

}  // namespace rdmad::catalog
